// The kernels behind a group's collectives. `scripts/kernels` builds them.
#define WARPRING_MOST_TEAMS 4
#include "collective/pipelined.cuh"
#include "collective/copied.cuh"
#include "collective/direct.cuh"
#include "collective/expert_pieces.cuh"
#include "collective/expert_round.cuh"
#include "collective/rms_norm.cuh"
#include "collective/shots.cuh"

using namespace warpring;
using namespace warpring::detail;

#define KERNEL(name, threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks) warpring_##name
#define EXCHANGE const __grid_constant__ Exchange exchange
#define DIRECT const __grid_constant__ Direct direct
#define EXPERTS const __grid_constant__ Experts experts
#define LIST const __grid_constant__ List list
#define NORM const __grid_constant__ Norm norm

// A small call's time goes into the instructions that one thread runs, so a small group has shorter kernels.
// A norm's blocks wait for each other, so two must fit an SM for every rank's to be resident.
KERNEL(group_low_latency_2, 576, 1)(EXCHANGE) { move_in_shots<2, Plain>(exchange); }
KERNEL(group_low_latency_4, 576, 1)(EXCHANGE) { move_in_shots<4, Plain>(exchange); }
KERNEL(group_low_latency_8, 576, 1)(EXCHANGE) { move_in_shots<8, Plain>(exchange); }
KERNEL(group_low_latency_general, 576, 1)(EXCHANGE) { move_in_shots<MOST_RANKS, General<Flat>>(exchange); }
KERNEL(group_low_latency_listed, 576, 1)(EXCHANGE, LIST) {
  move_in_shots<MOST_RANKS>(exchange, General<Listed>{{}, {list}});
}
KERNEL(group_low_latency_norm_2, 320, 2)(EXCHANGE, NORM) { reduce_and_normalise<2>(exchange, norm); }
KERNEL(group_low_latency_norm_4, 320, 2)(EXCHANGE, NORM) { reduce_and_normalise<4>(exchange, norm); }
KERNEL(group_low_latency_norm_8, 320, 2)(EXCHANGE, NORM) { reduce_and_normalise<8>(exchange, norm); }

// A rank with a GPU of its own fills an SM with one block. Two of half the size fit, so two ranks on one GPU can each
// have one on every SM.
KERNEL(group_pipelined_copy, 1024, 1)(EXCHANGE) { move_pieces<Copier<AlignedRows>>(exchange); }
KERNEL(group_pipelined_sum, 1024, 1)(EXCHANGE) { move_pieces<PlainReducer>(exchange); }
KERNEL(group_pipelined_general, 1024, 1)(EXCHANGE) { move_pieces<AnyMover<Flat>>(exchange, AnyRows<Flat>{}); }
KERNEL(group_pipelined_listed, 1024, 1)(EXCHANGE, LIST) {
  move_pieces<AnyMover<Listed>>(exchange, AnyRows<Listed>{{list}});
}
KERNEL(group_pipelined_pair, 1024, 1)(EXCHANGE) { move_pieces<PairReducer<FloatSum>>(exchange); }
KERNEL(group_pipelined_pair_general, 1024, 1)(EXCHANGE) { move_pieces<PairReducer<AnyReduction>>(exchange); }
KERNEL(group_direct_low_latency, 544, 1)(EXCHANGE, DIRECT) { reduce_in_place_or_in_shots(exchange, direct); }
KERNEL(group_direct_vote, 32, 1)(EXCHANGE, DIRECT) { vote_on_places(exchange, direct); }
KERNEL(group_direct_sum, 512, 2)(EXCHANGE, DIRECT) { work_in_place<FloatSum>(exchange, direct); }
KERNEL(group_direct_general, 512, 2)(EXCHANGE, DIRECT) { work_in_place<AnyReduction>(exchange, direct); }
KERNEL(group_direct_copy, 512, 2)(EXCHANGE, DIRECT) { work_in_place<NoReduction>(exchange, direct); }
KERNEL(group_copied_round, 256, 1)(EXCHANGE) { meet_between_copies(exchange); }
KERNEL(group_verdict, 1, 1)(EXCHANGE, const u64* verdict) { accept_verdict(exchange, verdict); }
KERNEL(norm, 512, 2)(NORM) { normalise_rows(norm); }

KERNEL(read_picks, 256, 1)(EXCHANGE, EXPERTS) { read_picks(exchange, experts); }
KERNEL(sort_tiles, 512, 1)(EXCHANGE, EXPERTS) { sort_tiles(exchange, experts); }
KERNEL(join_tiles, 512, 1)(EXCHANGE, EXPERTS) { join_tiles(exchange, experts); }
KERNEL(dispatch_round_2, 576, 1)(EXCHANGE, EXPERTS) { dispatch_in_a_round<2, true>(exchange, experts); }
KERNEL(dispatch_round_4, 576, 1)(EXCHANGE, EXPERTS) { dispatch_in_a_round<4, true>(exchange, experts); }
KERNEL(dispatch_round_8, 576, 1)(EXCHANGE, EXPERTS) { dispatch_in_a_round<8, true>(exchange, experts); }
KERNEL(dispatch_round_general, 576, 1)(EXCHANGE, EXPERTS) { dispatch_in_a_round<8, false>(exchange, experts); }
KERNEL(combine_round_2, 576, 1)(EXCHANGE, EXPERTS) { combine_in_a_round<2, true>(exchange, experts); }
KERNEL(combine_round_4, 576, 1)(EXCHANGE, EXPERTS) { combine_in_a_round<4, true>(exchange, experts); }
KERNEL(combine_round_8, 576, 1)(EXCHANGE, EXPERTS) { combine_in_a_round<8, true>(exchange, experts); }
KERNEL(combine_round_general, 576, 1)(EXCHANGE, EXPERTS) { combine_in_a_round<8, false>(exchange, experts); }
KERNEL(dispatch_pieces, 1024, 1)(EXCHANGE, EXPERTS) { switch_in_pieces<DispatchedPiece<true>>(exchange, experts); }
KERNEL(dispatch_pieces_general, 1024, 1)(EXCHANGE, EXPERTS) {
  switch_in_pieces<DispatchedPiece<false>>(exchange, experts);
}
KERNEL(combine_pieces, 1024, 1)(EXCHANGE, EXPERTS) { switch_in_pieces<CombinedPiece<true>>(exchange, experts); }
KERNEL(combine_pieces_general, 1024, 1)(EXCHANGE, EXPERTS) {
  switch_in_pieces<CombinedPiece<false>>(exchange, experts);
}
