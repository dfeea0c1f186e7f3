//! What a group does beyond its collectives, on the CPU and on a GPU.

use std::thread;

use warpring::Op;

use super::collectives::*;
use super::*;
use crate::fails;

/// For five ranks.
pub fn splits(join: &mut dyn FnMut() -> Rank) {
    let mut whole = join();
    let rank = whole.place().0;
    // The even ranks in reverse, rank 1 alone, and rank 3 in none.
    let part = whole.split((rank != 3).then_some(rank as u32 % 2), -(rank as i64));
    assert_eq!(part.is_none(), rank == 3);
    if let Some(mut part) = part {
        let expected: &[usize] = if rank == 1 { &[1] } else { &[4, 2, 0] };
        assert_eq!((part.host.old_ranks(), expected[part.place().0]), (expected, rank));
        part.expect(
            Call::AllGather,
            vec![0; expected.len()],
            &[rank as u64],
            &Vec::from_iter(expected.iter().map(|&old| old as u64)),
        );
        moves(&mut part, 1001);
        if rank != 1 {
            // Only these ranks make this one, which must not confuse the whole group's next.
            sends(&mut part.split(Some(7), 0).unwrap());
            if rank == 0 {
                part.handle().abort();
            } else {
                fails!(part.call::<u8>(Call::Barrier, vec![], &[]), PeerDied, "rank 2 (global rank 0) failed");
            }
        }
    }
    moves(&mut whole, 33);
    moves(&mut whole.split(Some(0), 0).unwrap(), 33);
}

/// For two ranks.
pub fn another_thread_ends_a_wait(join: &mut dyn FnMut() -> Rank) {
    let mut meeting = join().host;
    for call in [Call::AllReduce(Op::Sum), Call::Recv(1)] {
        let mut group = join();
        let handle = group.handle();
        handle.check().unwrap();
        if group.place().0 == 0 {
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(3 * SHORT);
                    handle.abort();
                });
                fails!(group.call(call.clone(), vec![1f32; 8], &[]), PeerDied, "rank 0 failed or gave up");
            });
            fails!(handle.check(), PeerDied, "rank 0 failed or gave up");
        }
        meeting.barrier(LONG).unwrap();
        fails!(group.call(Call::Recv(1 - group.place().0), vec![1f32; 8], &[]), PeerDied, "rank 0 failed or gave up");
        meeting.barrier(LONG).unwrap();
    }
    let handle = join().handle();
    fails!(handle.check(), Closed);
}

/// For two ranks.
pub fn a_pair_s_rings_come_with_its_first_message(join: &mut dyn FnMut() -> Rank) {
    let mut meeting = join().host;
    let (rank, values) = (meeting.rank(), floats(1, 5000));
    // Rank 0 sends so many and leaves, before or after rank 1 has first asked.
    for (count, leaves_first) in [(0, true), (0, false), (2, true), (2, false)] {
        let mut group = join();
        if rank == 0 {
            thread::sleep(if leaves_first { Default::default() } else { 2 * SHORT });
            (0..count).for_each(|_| group.expect(Call::Send(1), vec![], &values, &[]));
            drop(group);
            meeting.barrier(LONG).unwrap();
            continue;
        }
        leaves_first.then(|| meeting.barrier(LONG).unwrap());
        (0..count).for_each(|_| group.expect(Call::Recv(0), vec![0.0; 5000], &[], &values));
        fails!(group.call(Call::Recv(0), vec![0f32; 5000], &[]), Closed, "closed by rank 0");
        (!leaves_first).then(|| meeting.barrier(LONG).unwrap());
    }
    // Both begin at once.
    for _ in 0..if join().gpu.is_some() { 3 } else { 200 } {
        sends(&mut join());
    }
}

/// Every rank sends before it receives, and the last messages are longer than any ring.
pub fn batches_move_together(join: &mut dyn FnMut() -> Rank) {
    let mut group = join();
    let (rank, size) = group.place();
    for (step, len) in [
        (1, 0),
        (1, 1),
        (0, 1001),
        (1, 20_001),
        (0, 3_000_000),
        (1, if group.gpu.is_some() { 18 << 20 } else { 3 << 20 }),
    ] {
        let (next, last) = ((rank + step) % size, (rank + size - step) % size);
        let of = |rank: usize| Vec::from_iter((0..len).map(|at| (at * size + rank) as u32));
        group.expect(Call::SendRecv(next, last), vec![0; len], &of(rank), &of(last));
    }
    let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
    fails!(group.call(Call::SendRecv(next, size), vec![0u8; 2], &[1, 2]), Invalid, format!("no rank {size}"));
    fails!(group.call(Call::SendRecv(next, last), vec![0u32; 4], &[1, 2]), Mismatch);
    // The two that did not fit have stayed.
    group.expect(Call::SendRecv(next, last), vec![0u32; 2], &[3, 4], &[1, 2]);
    group.expect::<u8>(Call::Barrier, vec![], &[], &[]);
}
