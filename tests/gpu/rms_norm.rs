//! The fused norm on a GPU, against the CPU's.

use half::{bf16, f16};
use warpring::RawBuffer;

use super::collectives::*;
use super::*;

const EPS: f32 = 1e-5;

/// The output and the new residual. The buffers start `skew` elements past an aligned address.
fn on_gpu<T: Value>(rank: &mut Rank, skew: usize, [input, residual, weight]: [&[T]; 3]) -> [Vec<T>; 2] {
    let (group, tools) = rank.gpu.as_mut().unwrap();
    let guard = vec![0xa5u8; 16 + skew * size_of::<T>()];
    let place = |values: &[T]| {
        let memory = tools.stream.clone_htod(&[&guard[..], bytemuck::cast_slice(values), &guard].concat()).unwrap();
        // SAFETY: the memory is kept until the group has been synchronised.
        let raw = unsafe { RawBuffer::new(tools.address(&memory) + guard.len() as u64, size_of_val(values)) };
        (raw.with_dtype(T::TYPE), memory)
    };
    let [mut output, input, mut residual, weight] = [residual, input, residual, weight].map(place);
    // SAFETY: the toolbox outlives the group.
    let stream = unsafe { tools.raw_stream() };
    group.all_reduce_rms_norm(&stream, &mut output.0, &input.0, &mut residual.0, &weight.0, EPS).unwrap();
    group.synchronize().unwrap();
    [output, residual].map(|(_, memory)| {
        let bytes = tools.stream.clone_dtoh(&memory).unwrap();
        assert!(bytes.starts_with(&guard) && bytes.ends_with(&guard), "it wrote outside a buffer");
        bytemuck::pod_collect_to_vec(&bytes[guard.len()..bytes.len() - guard.len()])
    })
}

pub fn matches_the_cpu<T: Value + Into<f32>>(rank: &mut Rank, tolerance: f32) {
    let values =
        |seed, len| floats(seed, len).into_iter().map(|value| T::of(f64::from(value) / 64.0)).collect::<Vec<_>>();
    for (rows, width, skew) in
        [(0, 8, 0), (1, 1, 0), (5, 7, 1), (1, 8192, 0), (9, 4096, 3), (3, 20_001, 0), (600, 100, 0), (300, 4104, 0)]
    {
        let (input, residual, weight) =
            (values(rank.place().0, rows * width), values(8, rows * width), values(9, width));
        let (mut output, mut added) = (residual.clone(), residual.clone());
        rank.host.all_reduce_rms_norm(&mut output, &input, &mut added, &weight, EPS, LONG).unwrap();
        let found = on_gpu(rank, skew, [&input, &residual, &weight]);
        let what = format!("{rows} rows of {width} {}", T::TYPE);
        assert!(found[1] == added, "the residual of {what}");
        for (&found, &expected) in found[0].iter().zip(&output) {
            let (found, expected): (f32, f32) = (found.into(), expected.into());
            assert!((found - expected).abs() <= tolerance * expected.abs() + 1e-7, "{what}: {found}, not {expected}");
        }
        // One row alone may go another way, and must give the same bits.
        let last = rows.saturating_sub(1) * width..;
        let alone = on_gpu(rank, 0, [&input[last.clone()], &residual[last.clone()], &weight]);
        assert!(alone[0] == found[0][last], "the last row of {what}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_norm_matches_the_cpu_s_and_a_row_does_not_depend_on_its_batch() {
    on_every_rank(&[1, 2, 3, 8], true, |join| {
        let mut rank = join();
        matches_the_cpu::<f32>(&mut rank, 1e-5);
        matches_the_cpu::<f16>(&mut rank, 1.0 / 1000.0);
        matches_the_cpu::<bf16>(&mut rank, 1.0 / 125.0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_disagree_on_the_rows_get_an_error_and_nan() {
    on_every_rank(&[2], true, |join| {
        let mut member = join();
        let width = 2048 << member.place().0;
        let (group, tools) = member.gpu.as_mut().unwrap();
        let [mut output, input, mut residual, weight] =
            [8192, 8192, 8192, width].map(|len| tools.stream.alloc_zeros::<f32>(len).unwrap());
        group.all_reduce_rms_norm(&tools.stream, &mut output, &input, &mut residual, &weight, EPS).unwrap();
        fails!(group.synchronize(), Disagreement);
        assert!(tools.stream.clone_dtoh(&output).unwrap().iter().all(|value| value.is_nan()));
    });
}
