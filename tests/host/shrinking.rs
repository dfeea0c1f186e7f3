//! Groups on the CPU that outlive a rank.

use warpring::Group;

use crate::common::*;
use crate::fails;

#[test]
fn survivors_of_four_agree_whoever_is_killed_and_when() {
    survival::kill_and_shrink(4, false, 60);
}

#[test]
fn survivors_of_eight_do_too() {
    survival::kill_and_shrink(8, false, 15);
}

#[test]
fn a_stalled_rank_is_waited_for_until_it_is_named_and_then_disturbs_nobody() {
    survival::drop_a_stalled_rank(false);
}

#[test]
fn a_bad_argument_ends_nothing_and_a_group_shrinks_once() {
    let mut group = Group::join(&Scene::new().name("g"), 0, 1, LONG).unwrap();
    fails!(group.shrink_without(&[0], LONG), Invalid, "not another rank");
    fails!(group.shrink_without(&[8], LONG), Invalid, "not another rank");
    group.barrier(LONG).unwrap();
    assert!(group.old_ranks().is_empty());
    let shrunk = group.shrink(LONG).unwrap();
    assert_eq!((shrunk.old_ranks(), shrunk.last_completed()), (&[0][..], 1));
    fails!(group.shrink(LONG), Invalid, "shrunk already");
    fails!(group.barrier(LONG), PeerDied);
}
