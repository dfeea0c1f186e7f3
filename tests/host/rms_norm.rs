//! The all-reduce that is fused with RMSNorm, on the CPU.

use half::{bf16, f16};
use warpring::bindings::{Communicator, GroupOptions, Member, RmsNorm, Span, Task};
use warpring::{DType, Group, Op, RawStream, Result};

use crate::common::collectives::*;
use crate::common::*;
use crate::fails;

/// `error` is the most by which an output may differ from the exact one, as a share of it.
fn matches_the_separate_calls<T: Value + Into<f64>>(group: &mut Group, rows: usize, width: usize, error: f64) {
    let random = |seed, len| floats(seed, len).into_iter().map(|value| T::of(value.into())).collect::<Vec<_>>();
    let (input, before, weight) = (random(group.rank(), rows * width), random(20, rows * width), random(21, width));
    let (mut sum, mut output, mut residual) = (input.clone(), vec![T::of(0.0); input.len()], before.clone());
    // An `eps` that is large enough to show.
    let (eps, what) = (500.0, format!("{rows} rows of {width} {}", T::TYPE));
    group.all_reduce_rms_norm(&mut output, &input, &mut residual, &weight, eps, LONG).unwrap();
    group.all_reduce(&mut sum, Op::Sum, LONG).unwrap();

    let add = |(&a, &b): (&T, &T)| T::of((a.into() as f32 + b.into() as f32).into());
    assert!(before.iter().zip(&sum).map(add).eq(residual.iter().copied()), "{what}");
    for (output, row) in output.chunks(width).zip(residual.chunks(width)) {
        let mean_square = row.iter().map(|&value| value.into().powi(2)).sum::<f64>() / width as f64;
        for ((&found, &value), &weight) in output.iter().zip(row).zip(&weight) {
            let exact = value.into() / (mean_square + f64::from(eps)).sqrt() * weight.into();
            assert!((found.into() - exact).abs() <= exact.abs() * error + 1e-7, "{what}: {found:?} for {exact}");
        }
    }
    let mut of_rank_0 = output.clone();
    group.broadcast(&mut of_rank_0, 0, LONG).unwrap();
    assert!(output == of_rank_0, "{what}");
}

#[test]
fn it_gives_the_bits_of_an_all_reduce_and_an_addition_and_their_norm() {
    on_every_rank(&[1, 2, 3, 8], false, |join| {
        let mut group = join().host;
        for (rows, width) in [(0, 5), (1, 1), (9, 1), (3, 7), (5, 64), (2, 65), (37, 2880), (2, 40_001)] {
            matches_the_separate_calls::<bf16>(&mut group, rows, width, 1.01 / 256.0);
            matches_the_separate_calls::<f16>(&mut group, rows, width, 1.01 / 2048.0);
            matches_the_separate_calls::<f32>(&mut group, rows, width, 1e-6);
        }
    });
}

fn on_ones<T: Value>(group: &mut Group, lengths: [usize; 4], eps: f32) -> Result<()> {
    let [mut output, input, mut residual, weight] = lengths.map(|len| vec![T::of(1.0); len]);
    group.all_reduce_rms_norm(&mut output, &input, &mut residual, &weight, eps, LONG)
}

#[test]
fn bad_arguments_are_named_and_harm_nothing() {
    on_every_rank(&[2], false, |join| {
        let group = &mut join().host;
        if group.rank() == 0 {
            fails!(on_ones::<f64>(group, [4; 4], 0.0), Invalid, "all_reduce_rms_norm: ", "not f64");
            fails!(on_ones::<f32>(group, [2, 4, 4, 2], 0.0), Invalid, "4 elements and the output 2");
            fails!(on_ones::<f32>(group, [4, 4, 6, 2], 0.0), Invalid, "4 elements and the residual 6");
            fails!(on_ones::<f32>(group, [4, 4, 4, 3], 0.0), Invalid, "not whole rows of the weight's 3");
            fails!(on_ones::<f32>(group, [0; 4], 0.0), Invalid, "the weight is empty");
            for eps in [-1e-6, f32::NAN, f32::INFINITY] {
                fails!(on_ones::<f32>(group, [4; 4], eps), Invalid, "eps must be");
            }
        }
        on_ones::<f32>(group, [4; 4], 0.0).unwrap();
    });
}

#[test]
fn only_the_output_may_lie_on_the_input_and_items_are_whole_and_aligned() {
    let scene = Scene::new();
    let (mut group, mut memory) = (
        Communicator::join(Member::new(&scene.name("g"), 0, 1).unwrap(), GroupOptions::on(None).unwrap(), LONG)
            .unwrap(),
        [1f32; 16],
    );
    let base = memory.as_mut_ptr() as u64;
    let mut run = |offsets: [u64; 4], len| {
        let [output, input, residual, weight] = offsets.map(|at| Span { address: base + at, len });
        let norm = RmsNorm { dtype: DType::F32, output, input, residual, weight, eps: 0.0 };
        // SAFETY: every span lies in `memory`, and the CPU uses no stream.
        unsafe { group.submit(&[Task::RmsNorm(norm)], &RawStream::new(std::ptr::null_mut()), LONG) }
    };
    for (offsets, names) in [
        ([0, 4, 16, 32], "input and the output"),
        ([0, 16, 16, 32], "input and the residual"),
        ([0, 16, 32, 20], "input and the weight"),
        ([0, 16, 0, 32], "output and the residual"),
        ([0, 0, 16, 4], "output and the weight"),
        ([0, 16, 32, 32], "residual and the weight"),
    ] {
        fails!(run(offsets, 8), Invalid, names, "overlap");
    }
    fails!(run([0, 16, 34, 48], 8), Invalid, "residual of f32 must be aligned");
    fails!(run([0, 16, 32, 48], 6), Invalid, "6 bytes are not a whole number");
    run([0, 0, 8, 16], 8).unwrap();
    assert_eq!(memory[..6], [1.0, 1.0, 2.0, 2.0, 1.0, 1.0]);
}

#[test]
fn ranks_that_differ_in_rows_row_length_dtype_or_call_are_caught() {
    type Odd = fn(&mut Group) -> Result<()>;
    let cases: [(Odd, &str); 4] = [
        (|group| on_ones::<f16>(group, [8; 4], 0.0), "all_reduce_rms_norm of 1 row of 8 f16"),
        (|group| on_ones::<f16>(group, [0, 0, 0, 4], 0.0), "all_reduce_rms_norm of 0 rows of 4 f16"),
        (|group| on_ones::<bf16>(group, [8, 8, 8, 4], 0.0), "all_reduce_rms_norm of 2 rows of 4 bf16"),
        (|group| group.all_reduce(&mut [f16::ONE; 8], Op::Sum, LONG), "all_reduce (sum) of 8 f16"),
    ];
    on_every_rank(&[2], false, |join| {
        for (odd, name) in cases {
            let group = &mut join().host;
            let outcome = if group.rank() == 1 { odd(group) } else { on_ones::<f16>(group, [8, 8, 8, 4], 0.0) };
            fails!(
                outcome,
                Disagreement,
                format!("rank 1 called {name}"),
                "rank 0 called all_reduce_rms_norm of 2 rows of 4 f16"
            );
        }
    });
}
