//! The schedules against their closed forms, and against a plain simulation of every operation.

use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::random::tests::seeded;

fn pipeline(pp: u64, vpp: u64, micro_batches: u64, schedule: Schedule) -> Pipeline {
    Pipeline::new(&Degrees { pp, vpp, schedule, ..Degrees::SINGLE }, micro_batches)
}

/// (is forward, virtual stage, micro-batch)
type Operation = (bool, usize, usize);

/// A stage's operations, in the order of Megatron-LM's schedules.
fn program(stages: usize, chunks: usize, micro_batches: usize, gpipe: bool, stage: usize) -> Vec<Operation> {
    let round = if chunks == 1 { 1 } else { stages };
    let in_order = |forward: bool| {
        let mut operations = Vec::new();
        for first in (0..micro_batches).step_by(round) {
            for turn in 0..chunks {
                let chunk = if forward { turn } else { chunks - 1 - turn };
                operations
                    .extend((first..first + round).map(|batch| (forward, chunk * stages + stage, batch)));
            }
        }
        operations
    };
    let (forwards, mut backwards) = (in_order(true), in_order(false).into_iter());
    let warmup = match (gpipe, chunks) {
        (true, _) => forwards.len(),
        (false, 1) => stages - stage - 1,
        (false, _) => 2 * (stages - stage - 1) + (chunks - 1) * stages,
    };
    let mut operations = Vec::new();
    for (index, forward) in forwards.into_iter().enumerate() {
        operations.push(forward);
        if index >= warmup {
            operations.extend(backwards.next());
        }
    }
    operations.extend(backwards);
    operations
}

fn plain_step_s(programs: &[Vec<Operation>], virtual_stages: &[FwdBwd], delay_s: f64) -> f64 {
    let mut ends: HashMap<Operation, f64> = HashMap::new();
    let mut states = vec![(0, 0.0_f64); programs.len()];
    while ends.len() < programs.iter().map(Vec::len).sum() {
        for (program, (next, clock_s)) in programs.iter().zip(&mut states) {
            let Some(&(forward, virtual_stage, batch)) = program.get(*next) else { continue };
            let needs = if forward {
                virtual_stage.checked_sub(1)
            } else {
                Some(virtual_stage + 1).filter(|&virtual_stage| virtual_stage < virtual_stages.len())
            };
            let ready_s = needs.map_or(Some(0.0), |virtual_stage| {
                ends.get(&(forward, virtual_stage, batch)).map(|end_s| end_s + delay_s)
            });
            if let Some(ready_s) = ready_s {
                *clock_s = clock_s.max(ready_s)
                    + if forward {
                        virtual_stages[virtual_stage].forward
                    } else {
                        virtual_stages[virtual_stage].backward
                    };
                ends.insert(program[*next], *clock_s);
                *next += 1;
            }
        }
    }
    ends.into_values().fold(0.0, f64::max)
}

#[test]
fn equal_stages_have_the_closed_form_bubble() {
    for (stages, chunks, rounds) in
        (2..10).flat_map(|p| (1..5).flat_map(move |v| [1, 2, 5, 7, 100].map(|r| (p, v, r))))
    {
        let virtual_stages = vec![FwdBwd::new(1.0, 2.0); (stages * chunks) as usize];
        let ideal_s = (rounds * stages * chunks * 3) as f64;
        let expected_s = ideal_s * (1.0 + (stages - 1) as f64 / (chunks * rounds * stages) as f64);
        for schedule in [Schedule::baseline(chunks), Schedule::Gpipe] {
            let step_s =
                pipeline(stages, chunks, rounds * stages, schedule).step_s(&virtual_stages, &[], 0.0);
            assert!(
                (step_s / expected_s - 1.0).abs() < 1e-12,
                "{stages} {chunks} {rounds}: {step_s} for {expected_s}"
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn unequal_virtual_stages_match_a_plain_simulation(
        stages in 2..7_usize, chunks in 1..5_usize, rounds in 1..20_usize, gpipe: bool,
        sizes in prop::collection::vec((1.0..2.0_f64, 1.8..2.8_f64), 24), delay_s in 0.0..0.3_f64,
    ) {
        let (gpipe, micro_batches) = (gpipe && chunks == 1, rounds * stages);
        let virtual_stages: Vec<_> = sizes[..stages * chunks].iter().map(|&(size, ratio)| FwdBwd::new(size, size * ratio)).collect();
        let programs: Vec<_> = (0..stages).map(|stage| program(stages, chunks, micro_batches, gpipe, stage)).collect();
        let schedule = if gpipe { Schedule::Gpipe } else { Schedule::baseline(chunks as u64) };
        let pipeline = pipeline(stages as u64, chunks as u64, micro_batches as u64, schedule);

        let plain_s = plain_step_s(&programs, &virtual_stages, delay_s);
        let simulated_s = pipeline.simulate(&virtual_stages, delay_s, |_| ());
        prop_assert!((simulated_s / plain_s - 1.0).abs() < 1e-12);
        prop_assert!(pipeline.least_s(&virtual_stages, delay_s) <= plain_s * (1.0 + 1e-12));
        let extended = pipeline.step_s(&virtual_stages, &[], delay_s) / plain_s - 1.0;
        prop_assert!(extended.abs() < 0.025, "{extended}");

        let (step_s, path) = pipeline.critical_path(&virtual_stages, 0.0);
        let path_s: f64 = path.iter().zip(&virtual_stages).map(|(n, virtual_stage)| n.forward * virtual_stage.forward + n.backward * virtual_stage.backward).sum();
        prop_assert!((path_s / step_s - 1.0).abs() < 1e-9 && (step_s / pipeline.step_s(&virtual_stages, &[], 0.0) - 1.0).abs() < 1e-12);

        let timeline = pipeline.timeline(&virtual_stages, &[], delay_s).unwrap();
        let listed = timeline.passes.chunks(4).map(|pass| (pass[3] == 1, pass[1] as usize * stages + pass[0] as usize, pass[2] as usize));
        prop_assert!(listed.eq(programs.iter().flatten().copied()));

        for (stage, program) in programs.iter().enumerate() {
            let changes = program.iter().map(|&(forward, virtual_stage, _)| if forward { 1.0 } else { -1.0 } * virtual_stages[virtual_stage].forward);
            let (_, peak) = changes.fold((0.0, 0.0_f64), |(held, peak), change| (held + change, peak.max(held + change)));
            prop_assert!((pipeline.peak_held(stage, |chunk| virtual_stages[chunk * stages + stage].forward, |_| 0.0) - peak).abs() < 1e-9);
        }
    }

    /// Logged runs can have micro-batches that no framework would accept.
    #[test]
    fn any_number_of_micro_batches_finishes(stages in 1..9_u64, chunks in 1..5_u64, micro_batches in 1..60_u64) {
        let virtual_stages = vec![FwdBwd::new(1.0, 2.0); (stages * chunks) as usize];
        let step_s = pipeline(stages, chunks, micro_batches, Schedule::baseline(chunks)).step_s(&virtual_stages, &[], 0.0);
        let (own_s, serial_s) = ((3 * chunks * micro_batches) as f64, (3 * chunks * (micro_batches + stages - 1)) as f64);
        prop_assert!((own_s..=serial_s).contains(&step_s), "{step_s}");
    }
}
