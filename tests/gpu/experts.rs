//! Dispatches and combines on streams. python/tests/test_experts.py has the random routings.

use warpring::{StreamPicks, Switch};

use super::collectives::on_every_rank;

/// Every row picks the last expert of rank 0, and the first of the rank after its own.
#[test]
#[ignore = "needs a GPU"]
fn rows_reach_their_experts_and_come_back_summed() {
    on_every_rank(&[3], true, |join| {
        let mut member = join();
        let (group, tools) = member.gpu.as_mut().unwrap();
        let (rank, stream) = (group.rank(), &tools.stream);
        for (rows, width) in [(2, 12), (3000, 1024)] {
            let (switch, room) = (Switch::expert_major(6, 2, rows, 1), 4 * rows);
            let picks = stream.clone_htod(&[1, 2 * (rank as i32 + 1) % 6].repeat(rows)).unwrap();
            let table = stream.alloc_zeros::<u32>(switch.table_len(3).unwrap()).unwrap();
            let routing = group.route(stream, &switch, &picks, table).unwrap();
            let input = stream.clone_htod(&vec![rank as f32 + 1.0; rows * width]).unwrap();
            let weights = stream.clone_htod(&[0.25f32, 0.75].repeat(rows)).unwrap();
            let [mut placed, mut placed_weights, mut output] =
                [room * width, room, rows * width].map(|len| stream.alloc_zeros::<f32>(len).unwrap());
            let picks = StreamPicks { weights: &weights, placed_weights: &mut placed_weights, placed_experts: None };
            group.dispatch(stream, &routing, &mut placed, &input, width, Some(picks)).unwrap();
            group.combine(stream, &routing, &mut output, &placed, width).unwrap();
            group.synchronize().unwrap();
            let counts = [rows as u32, if rank == 0 { 3 * rows as u32 } else { 0 }];
            assert_eq!(stream.clone_dtoh(routing.table()).unwrap()[routing.counts()], counts);
            let (placed, weights) = (stream.clone_dtoh(&placed).unwrap(), stream.clone_dtoh(&placed_weights).unwrap());
            assert!(placed[..rows * width].iter().all(|&value| value == ((rank + 2) % 3 + 1) as f32));
            assert_eq!([weights[0], weights[rows]], [0.75, if rank == 0 { 0.25 } else { 0.0 }]);
            assert!(stream.clone_dtoh(&output).unwrap().iter().all(|&value| value == 2.0 * (rank as f32 + 1.0)));
        }
    });
}
