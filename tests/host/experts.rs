//! Dispatches and combines on the CPU. python/tests/test_experts.py has the random routings.

use warpring::{Picks, Switch};

use crate::common::collectives::on_every_rank;
use crate::common::*;
use crate::fails;

#[test]
fn a_flat_routing_gives_each_row_once_with_its_local_experts() {
    on_every_rank(&[2], false, |join| {
        let mut group = join().host;
        let (rank, switch) = (group.rank(), Switch::flat(4, 2, 2));
        let picks: &[i64] = [&[1, 0, 3, 0][..], &[2, 1]][rank];
        let (rows, weights): (&[f32], &[f32]) =
            [(&[1.0, 2.0][..], &[0.1, 0.2, 0.3, 0.4][..]), (&[3.0], &[0.5, 0.6])][rank];
        fails!(group.route(&switch, &[0.0f32; 2], LONG), Invalid, "the picks must be i32 or i64");
        fails!(group.route(&switch, &[0; 3], LONG), Invalid, "the picks must have 2 items");
        let routing = group.route(&switch, picks, LONG).unwrap();
        let (mut placed, mut placed_weights, mut experts) = ([9.0; 3], [9.0; 6], [9; 6]);
        fails!(
            group.dispatch(&routing, &mut placed, &[0.0; 5], 1, None, LONG),
            Invalid,
            "dispatch: the rows must have"
        );
        let picks = Picks { weights, placed_weights: &mut placed_weights, placed_experts: Some(&mut experts) };
        group.dispatch(&routing, &mut placed, rows, 1, Some(picks), LONG).unwrap();
        let expected = [
            ([1.0, 2.0, 3.0], [0.1, 0.2, 0.0, 0.4, 0.0, 0.6], [1, 0, -1, 0, -1, 1], &[2, 2][..]),
            ([2.0, 3.0, 9.0], [0.3, 0.0, 0.5, 0.0, 0.0, 0.0], [1, -1, 0, -1, -1, -1], &[1, 1]),
        ];
        assert_eq!((placed, placed_weights, experts, &routing.table()[routing.counts()]), expected[rank]);
        let mut back = vec![0.0; rows.len()];
        group.combine(&routing, &mut back, &placed, 1, LONG).unwrap();
        assert_eq!(back, [&[1.0, 4.0][..], &[6.0]][rank]);
    });
}
