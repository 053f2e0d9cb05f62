//! The scheduler's means and tails against a simulation that follows every request through every step.
//!
//! The simulation asks the cost model only what a step's matrices take. It has its own queue, batch, cache and attention.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::cost::{Batch, Costs};
use super::estimate::{Estimate, Request};
use super::spec::{Job, Replica};
use super::traffic::histogram;
use crate::hardware::Gpu;
use crate::random::Random;

const LAYERS: f64 = 32.0;
const KV_BYTES_A_TOKEN: f64 = LAYERS * 2.0 * 8.0 * 128.0 * 2.0;
const FLOPS_A_PAIR: f64 = LAYERS * 4.0 * 32.0 * 128.0;

#[derive(Clone, Copy, Default)]
struct Sequence {
    arrived_s: f64,
    first_s: Option<f64>,
    input: u32,
    output: u32,
    computed: u32,
    written: u32,
    /// The micro-batch that had its latest tokens, and in which it decodes.
    lane: usize,
}

#[derive(Clone, Default)]
struct Rank {
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
}

/// Llama 3.1 8B on H100s.
struct Case {
    request: Value,
    lengths: Vec<(u32, u32)>,
}

#[derive(Debug)]
struct Simulated {
    ttft_s: f64,
    ttft_p99_s: f64,
    tpot_s: f64,
    output_tokens_per_s: f64,
}

fn uniform(random: &mut Random) -> f64 {
    (random.below(1 << 30) as f64 + 0.5) / f64::from(1 << 30)
}

fn log_normal(random: &mut Random, median: f64, sigma: f64) -> u32 {
    let normal = (-2.0 * uniform(random).ln()).sqrt() * (std::f64::consts::TAU * uniform(random)).cos();
    (median * (sigma * normal.clamp(-3.0, 3.0)).exp()).ceil() as u32
}

fn pick<T: Copy>(random: &mut Random, items: &[T]) -> T {
    items[random.below(items.len())]
}

impl Sequence {
    /// What it must compute before it writes again: its prompt, and after a preemption its answer so far.
    fn left(&self) -> u32 {
        self.input + self.written - self.computed
    }

    fn is_decoding(&self) -> bool {
        self.written > 0 && self.left() == 1
    }
}

impl Rank {
    /// Preempts the newest while the cache overflows, and admits in order. Gives each running sequence's tokens.
    fn schedule(&mut self, replica: &Replica, kv_tokens: u32, mixes: bool, lane: usize) -> Vec<u32> {
        let mut held: u32 = self.running.iter().map(|one| one.input + one.written).sum();
        while held > kv_tokens {
            let newest = self.running.pop().unwrap();
            held -= newest.input + newest.written;
            self.waiting.push_front(Sequence { computed: 0, ..newest });
        }
        let mut budget = replica.max_batch_tokens as u32;
        let mut tokens = Vec::with_capacity(self.running.len() + 4);
        loop {
            if tokens.len() == self.running.len() {
                let has_slot = budget > 0 && (self.running.len() as u64) < replica.max_sequences;
                match self.waiting.front() {
                    Some(next) if has_slot && held + next.input + next.written + 16 <= kv_tokens => {
                        held += next.input + next.written;
                        self.running.extend(self.waiting.pop_front());
                    }
                    _ => break,
                }
            }
            let next = self.running[tokens.len()];
            let is_due = !next.is_decoding() || (mixes && next.lane == lane);
            tokens.push(if is_due && next.written < next.output { next.left().min(budget) } else { 0 });
            budget -= tokens[tokens.len() - 1];
        }
        tokens
    }
}

impl Case {
    fn random(seed: u64, sigma: f64, requests: usize) -> Self {
        let random = &mut Random::new(seed, 0);
        let (input, output) =
            (pick(random, &[150.0, 600.0, 2000.0, 6000.0]), pick(random, &[30.0, 100.0, 300.0]));
        let lengths: Vec<_> = (0..requests)
            .map(|_| (log_normal(random, input, sigma), log_normal(random, output, sigma)))
            .collect();
        let (inputs, outputs): (Vec<_>, Vec<_>) = lengths.iter().copied().unzip();
        let fitted: Value =
            serde_json::from_str(include_str!("../../../../python/loadmaster/data/inference.json")).unwrap();
        let constants = fitted["constants"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, one)| (name.clone(), one["value"].clone()));
        let attention =
            json!({"heads": 32, "kv_heads": 8, "head_dim": 128, "value_dim": 128, "qk_norm": false});
        let layer = json!({"attention": attention, "mlp_width": 14336, "gated": true, "norms": 2, "vector_parameters": 8192});
        let request = json!({
            "job": {
                "model": {
                    "hidden": 4096, "vocab": 128_256, "tied": false, "learned_positions": 0, "dropout": false,
                    "other_parameters": 4096, "layer_kinds": [layer], "layer_order": vec![0; 32], "mtp_layers": 0,
                },
                "traffic": {
                    "bins": histogram(&inputs, &outputs), "cached_share": 0,
                    "longest_tokens": lengths.iter().map(|one| one.0 + one.1).max(),
                    "longest_output_tokens": outputs.iter().max(),
                },
                "weights": "bf16", "kv_bytes": 2, "memory_utilization": pick(random, &[0.5, 0.9]),
                "engine": {
                    "mixes_steps": random.below(3) > 0, "reserves_output": false, "shares_what_is_free": false,
                    "logit_bytes": 8, "is_compiled": false,
                },
                "constants": constants.collect::<serde_json::Map<_, _>>(),
            },
            "gpu": {
                "architecture": "hopper", "memory_bytes": 85_000_000_000_u64, "peak_flops": 989e12, "matmul_flops": 794e12,
                "memory_bytes_per_s": 3.35e12, "gpus_per_node": 8, "scale_up_domain": 8, "scale_up_bytes_per_s": 450e9,
                "full_mesh": false, "nic_bytes_per_s": 50e9, "host_memory_bytes": 0,
            },
            "replica": {
                "tp": 1, "pp": 1, "dp": 1, "ep": 1, "role": "both", "max_sequences": pick(random, &[64, 256, 1024]),
                "max_batch_tokens": pick(random, &[1024, 2048, 8192, 16384]),
            },
        });
        Self { request, lengths }
    }

    fn estimate(&self, load: &Value) -> Estimate {
        let mut request = self.request.clone();
        request["load"] = load.clone();
        serde_json::from_value::<Request>(request).unwrap().estimate().unwrap()
    }

    fn simulate(&self, load: &Value) -> Simulated {
        let job: Job = serde_json::from_value(self.request["job"].clone()).unwrap();
        let gpu: Gpu = serde_json::from_value(self.request["gpu"].clone()).unwrap();
        let Estimate { replica, kv_tokens, .. } = self.estimate(load);
        let (costs, constants, random) =
            (Costs::new(&job, &gpu, &replica), job.constants, &mut Random::new(0, 1));
        let (rate, clients) =
            (load["request_rate"].as_f64(), load["concurrency"].as_u64().unwrap_or(0) as usize);
        let mut unsent =
            self.lengths.iter().map(|&(input, output)| Sequence { input, output, ..Sequence::default() });
        let mut rank = Rank { waiting: unsent.by_ref().take(clients).collect(), running: Vec::new() };
        let (mut now_s, mut next_s, mut ttfts, mut decoding_s) = (0.0, 0.0, Vec::new(), 0.0);
        let mut sent = VecDeque::<Sequence>::new();
        // As in vLLM and SGLang, `pp` micro-batches take turns, and a prompt's next chunk goes in the next of them.
        let stages = replica.pp as usize;
        let (mut free_s, mut back_s, mut lane) = (vec![0.0; stages], vec![0.0; stages], 0);
        while ttfts.len() < self.lengths.len() {
            while let Some(rate) = rate
                && (next_s <= now_s || rank.running.len() + rank.waiting.len() == 0)
                && let Some(next) = unsent.next()
            {
                now_s = f64::max(now_s, next_s);
                rank.waiting.push_back(Sequence { arrived_s: next_s, ..next });
                next_s -= uniform(random).ln() / rate;
            }
            while let Some(next) = sent.front().copied()
                && (next.arrived_s <= now_s || rank.running.len() + rank.waiting.len() == 0)
            {
                now_s = f64::max(now_s, next.arrived_s);
                rank.waiting.extend(sent.pop_front());
            }
            let mut tokens = rank.schedule(&replica, kv_tokens as u32, job.engine.mixes_steps, lane);
            if tokens.iter().all(|&count| count == 0) {
                tokens = rank.running.iter().map(|one| u32::from(one.lane == lane)).collect();
            }
            let (mut decodes, mut chunk, mut read, mut pairs) = (0.0, 0.0, 0.0, 0.0);
            for (one, &count) in rank.running.iter().zip(&tokens).filter(|pair| *pair.1 > 0) {
                let (count, before) = (f64::from(count), f64::from(one.computed));
                if one.is_decoding() {
                    (decodes, read) = (decodes + 1.0, read + before);
                } else {
                    (chunk, pairs) = (chunk + count, pairs + count * (before + count / 2.0));
                }
            }
            let attention_s =
                pairs * FLOPS_A_PAIR / (794e12 * constants.attention_efficiency) / f64::max(chunk, 1.0);
            let step = costs.step(Batch { decodes, chunk, attention_s, all_tokens: decodes + chunk });
            let read_s = read * KV_BYTES_A_TOKEN / (gpu.memory_bytes_per_s * constants.cache_efficiency);
            let pass_s = (step.total_s() - step.attention_s + read_s + chunk * attention_s) / stages as f64;
            back_s[lane] = now_s;
            for stage in free_s.iter_mut().filter(|_| decodes + chunk > 0.0) {
                *stage = back_s[lane].max(*stage) + pass_s;
                back_s[lane] = *stage;
            }

            for (one, count) in rank.running.iter_mut().zip(tokens).filter(|pair| pair.1 > 0) {
                (one.computed, one.lane) = (one.computed + count, lane);
                if one.left() == 0 {
                    one.written += 1;
                    one.first_s = one.first_s.or(Some(back_s[lane]));
                }
            }
            lane = (lane + 1) % stages;
            now_s = f64::max(now_s, back_s[lane]);
            for done in rank.running.extract_if(.., |one| one.written == one.output && one.lane == lane) {
                let first_s = done.first_s.unwrap();
                ttfts.push(first_s - done.arrived_s + constants.front_end_s + 1e-6 * f64::from(done.input));
                decoding_s += now_s - first_s;
                let next = if rate.is_none() { unsent.next() } else { None };
                sent.extend(next.map(|next| Sequence { arrived_s: now_s + constants.front_end_s, ..next }));
            }
        }
        ttfts.sort_by(f64::total_cmp);
        let (count, written) =
            (ttfts.len() as f64, self.lengths.iter().map(|one| f64::from(one.1)).sum::<f64>());
        Simulated {
            ttft_s: ttfts.iter().sum::<f64>() / count,
            ttft_p99_s: ttfts[ttfts.len() * 99 / 100],
            tpot_s: decoding_s / (written - count),
            output_tokens_per_s: written / now_s,
        }
    }

    /// Estimated over simulated: TTFT, its tail, TPOT and throughput.
    fn ratios(&self, load: &Value) -> [f64; 4] {
        let (ours, real) = (self.estimate(load), self.simulate(load));
        [
            ours.ttft_s / real.ttft_s,
            ours.ttft_p99_s / real.ttft_p99_s,
            ours.tpot_s / real.tpot_s,
            ours.output_tokens_per_s / real.output_tokens_per_s,
        ]
    }
}

/// For each figure, the median error and the share of the cases within 15%.
fn summary(ratios: &[[f64; 4]]) -> [(f64, f64); 4] {
    let summary = [0, 1, 2, 3].map(|figure| {
        let mut errors: Vec<f64> = ratios.iter().map(|case| (case[figure] - 1.0).abs()).collect();
        errors.sort_by(f64::total_cmp);
        (
            errors[errors.len() / 2],
            errors.partition_point(|&error| error <= 0.15) as f64 / errors.len() as f64,
        )
    });
    println!("TTFT, its tail, TPOT and throughput: {summary:.2?}");
    summary
}

#[test]
fn random_arrivals_agree_with_the_simulation() {
    let ratios = (1000..1060).map(|seed| {
        let case = Case::random(seed, [0.0, 0.4, 0.9][seed as usize % 3], 12_000);
        let most = case.estimate(&json!({"request_rate": 1})).max_request_rate;
        case.ratios(&json!({"request_rate": most * [0.15, 0.4, 0.65, 0.8][seed as usize % 4]}))
    });
    for (median, within) in summary(&ratios.collect::<Vec<_>>()) {
        assert!(median < 0.08 && within >= 0.85);
    }
}

#[test]
fn pipelines_agree_with_the_simulation() {
    let (mut open, mut closed) = (Vec::new(), Vec::new());
    for seed in 1000..1060 {
        let clients = [1, 8, 32, 128, 500][seed as usize % 5];
        let [long, short] = [4000, 10 * clients.max(10)].map(|requests| {
            let mut case = Case::random(seed, [0.2, 0.4, 0.9][seed as usize % 3], requests);
            case.request["replica"]["pp"] = json!([2, 4, 8][seed as usize / 3 % 3]);
            case
        });
        let most = long.estimate(&json!({"request_rate": 1})).max_request_rate;
        open.push(long.ratios(&json!({"request_rate": most * [0.15, 0.4, 0.65, 0.8][seed as usize % 4]})));
        closed.push(short.ratios(&json!({"concurrency": clients, "requests": short.lengths.len()})));
    }
    for [ttft, _, tpot, throughput] in [summary(&open), summary(&closed)] {
        assert!(ttft.0 < 0.1 && tpot.0 < 0.15 && throughput.1 > 0.75);
    }
}

#[test]
fn benchmarks_agree_with_the_simulation() {
    let ratios = (1000..1060).map(|seed| {
        let clients = [2, 8, 32, 128, 1000][seed as usize % 5];
        // Clients with equal answers would stay in step for ever, which the estimate assumes only of a single batch.
        let (requests, least_sigma) = if clients == 1000 { (1000, 0.0) } else { (10 * clients.max(50), 0.2) };
        let case = Case::random(seed, [least_sigma, 0.4, 0.9][seed as usize % 3], requests);
        case.ratios(&json!({"concurrency": clients, "requests": requests}))
    });
    let [ttft, tail, tpot, throughput] = summary(&ratios.collect::<Vec<_>>());
    for (median, within) in [ttft, tpot, throughput] {
        assert!(median < 0.06 && within >= 0.9);
    }
    assert!(tail.0 < 0.15);
}
