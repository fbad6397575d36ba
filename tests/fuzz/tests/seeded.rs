//! The fuzzer's checks, on a fixed set of mutations.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

proptest! {
    #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn mutated_inputs_keep_each_parsers_contract(
        mut input in select(pinfold_fuzz::seeds()),
        edits in prop::collection::vec((any::<[Index; 2]>(), 0..4usize, 0..6usize, any::<Option<u8>>()), 0..4),
    ) {
        for ([to, from], cut, copied, byte) in edits {
            let (to, from) = (1 + to.index(input.len()), from.index(input.len()));
            let piece: Vec<u8> = input[from..].iter().copied().take(copied).chain(byte).collect();
            input.splice(to..input.len().min(to + cut), piece);
        }
        pinfold_fuzz::check(&input);
    }
}
