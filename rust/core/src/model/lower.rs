//! What each kind of layer is made of. This runs once for a job.

use serde::{Deserialize, Deserializer};

use super::layer::{Experts, Latent, Layer, Model, VisionTower};
use super::op::{
    Attention, Block, Linear, Matrix, Module, Op, Operator, Part, Pointwise, Projection, Route, Split, Tensor,
};

impl<'de> Deserialize<'de> for Model {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let model = Model::<Layer>::deserialize(deserializer)?;
        let lower =
            |layer: &Layer, hidden| Lowering { model: &model, layer, hidden, ops: Vec::new() }.finish();
        let Model { hidden, vocab, tied, learned_positions, dropout, other_parameters, mtp_layers, .. } =
            model;
        let layer_kinds = model.layer_kinds.iter().map(|layer| lower(layer, hidden)).collect();
        let vision =
            model.vision.as_ref().map(|&VisionTower { depth, hidden, ref layer, other_parameters }| {
                VisionTower { depth, hidden, layer: lower(layer, hidden), other_parameters }
            });
        let layer_order = model.layer_order;
        Ok(Self {
            hidden,
            vocab,
            tied,
            learned_positions,
            dropout,
            other_parameters,
            layer_kinds,
            layer_order,
            mtp_layers,
            vision,
        })
    }
}

/// A layer on its way to a [`Block`].
struct Lowering<'a> {
    model: &'a Model<Layer>,
    layer: &'a Layer,
    hidden: u64,
    ops: Vec<Operator>,
}

impl Lowering<'_> {
    fn finish(mut self) -> Block {
        // Transformer Engine fuses a norm into the product that follows, unless several products read it.
        let (is_latent, is_sparse) = (self.layer.attention.latent.is_some(), self.layer.experts.is_some());
        let (stream, norms) = (Tensor::Stream(self.hidden), self.layer.norms);
        self.norms(Part::Mixer, stream, norms.div_ceil(2), is_latent || is_sparse && norms == 1);
        self.attention();
        self.residual(Part::Mixer);
        self.norms(Part::Mlp, stream, norms / 2, is_sparse);
        let first = self.ops.len();
        self.dense_mlp();
        if let Some(experts) = self.layer.experts {
            self.experts(experts);
        }
        self.save_input(first, &[Module::Gate, Module::Up, Module::GateUp, Module::Router], is_sparse);
        self.residual(Part::Mlp);
        Block::new(self.ops, self.layer.vector_parameters)
    }

    fn push(&mut self, part: Part, op: Op) -> &mut Operator {
        self.ops.push(Operator { op, part, is_rerun: false, saves_rerun: false });
        let last = self.ops.len() - 1;
        &mut self.ops[last]
    }

    /// Only the first of them can be recomputed by itself.
    fn norms(&mut self, part: Part, tensor: Tensor, count: u64, is_rerun: bool) {
        let kind = if self.layer.gated { Pointwise::RmsNorm } else { Pointwise::LayerNorm };
        for index in 0..count {
            self.push(part, Op::Pointwise(kind, tensor)).is_rerun = is_rerun && index == 0;
        }
    }

    fn residual(&mut self, part: Part) {
        for kind in self.model.dropout.then_some(Pointwise::Dropout).into_iter().chain([Pointwise::Residual])
        {
            self.push(part, Op::Pointwise(kind, Tensor::Stream(self.hidden)));
        }
    }

    /// Has the first product from `first` on save the normed stream, for all the `readers` that the layer has.
    fn save_input(&mut self, first: usize, readers: &[Module], is_rerun: bool) {
        let linears = self.ops[first..]
            .iter()
            .filter_map(|each| if let Op::Linear(own) = &each.op { Some(own) } else { None });
        let modules = linears.flat_map(|linear| &linear.projections).map(|projection| projection.module);
        let readers: Vec<_> = modules.filter(|module| readers.contains(module)).collect();
        if let Some(Operator { op: Op::Linear(linear), saves_rerun, .. }) = self.ops.get_mut(first) {
            (linear.saves, *saves_rerun) = (Some((Tensor::Stream(self.hidden), readers.into())), is_rerun);
        }
    }

    fn attention(&mut self) {
        let (described, hidden, first) = (self.layer.attention, self.hidden, self.ops.len());
        let (heads, kv_heads, key_dim, value_dim) =
            (described.heads, described.kv_heads, described.head_dim, described.value_dim);
        let attention = Attention { heads, kv_heads, key_dim, value_dim, window: described.window };
        if let Some(latent) = described.latent {
            self.latents(&attention, latent);
        } else {
            let parts = [
                (Module::Query, heads * key_dim),
                (Module::Key, kv_heads * key_dim),
                (Module::Value, kv_heads * value_dim),
            ];
            self.push(Part::Mixer, Op::Linear(fused(Module::QueryKeyValue, hidden, &parts)));
        }
        let readers = [
            Module::Query,
            Module::Key,
            Module::Value,
            Module::QueryKeyValue,
            Module::QueryDown,
            Module::KeyValueDown,
        ];
        self.save_input(first, &readers, described.latent.is_some());
        let [queries, keys, ..] = attention.tensors();
        for tensor in [queries, keys] {
            self.norms(Part::Mixer, tensor, described.qk_norm.into(), false);
            if self.model.learned_positions == 0 {
                self.push(Part::Mixer, Op::Pointwise(Pointwise::Rotary, tensor));
            }
        }
        self.push(Part::Mixer, Op::Attention(attention)).saves_rerun = described.latent.is_some();
        self.push(Part::Mixer, Op::Linear(linear(Module::Output, heads * value_dim, hidden, Split::Rows)));
    }

    fn latents(&mut self, attention: &Attention, Latent { q_rank, kv_rank, rope_dim }: Latent) {
        let (hidden, queries) = (self.hidden, attention.heads * attention.key_dim);
        let mut widen = |down, up, rank, unranked, outputs| {
            self.push(Part::Mixer, Op::Linear(linear(down, hidden, rank + unranked, Split::Whole)));
            self.push(Part::Mixer, Op::Pointwise(Pointwise::LatentNorm, Tensor::Stream(rank)));
            self.push(Part::Mixer, Op::Linear(linear(up, rank, outputs, Split::Columns))).is_rerun = true;
        };
        let keys_and_values = attention.heads * (attention.key_dim - rope_dim + attention.value_dim);
        widen(Module::KeyValueDown, Module::KeyValueUp, kv_rank, rope_dim, keys_and_values);
        if q_rank > 0 {
            widen(Module::QueryDown, Module::QueryUp, q_rank, 0, queries);
        } else {
            self.push(Part::Mixer, Op::Linear(linear(Module::Query, hidden, queries, Split::Columns)));
        }
    }

    fn activation(&self) -> Pointwise {
        if self.layer.gated { Pointwise::Swiglu } else { Pointwise::Gelu }
    }

    fn dense_mlp(&mut self) {
        let (hidden, width) = (self.hidden, self.layer.mlp_width);
        if width == 0 {
            return;
        }
        let parts = [(Module::Up, width), (Module::Gate, width)];
        let up = fused(Module::GateUp, hidden, &parts[..=usize::from(self.layer.gated)]);
        self.push(Part::Mlp, Op::Linear(up));
        self.push(Part::Mlp, Op::Pointwise(self.activation(), Tensor::Columns(width)));
        let saves = Some((Tensor::Columns(width), vec![Module::Down].into()));
        self.push(
            Part::Mlp,
            Op::Linear(Linear { saves, ..linear(Module::Down, width, hidden, Split::Rows) }),
        );
    }

    fn experts(&mut self, Experts { count, top_k, width, bias }: Experts) {
        let (hidden, halves) = (self.hidden, 1 + u64::from(self.layer.gated));
        let route = Route { experts: count, top_k, width: hidden, expert_width: width };
        let routed = |module, rows, columns, split, fused, input| {
            let matrix = Matrix { rows, columns, split };
            Op::Linear(Linear {
                matrix,
                route: Some(route),
                expert_biases: if bias { columns } else { 0 },
                projections: vec![Projection { module, matrix, fused }],
                saves: Some((input, vec![module].into())),
            })
        };
        let (arrived, inside) = (Tensor::Dispatched(route), Tensor::InExperts(route));
        self.push(Part::Experts, Op::Linear(linear(Module::Router, hidden, count, Split::Whole)));
        self.push(Part::Experts, Op::Route(route));
        self.push(
            Part::Experts,
            routed(Module::ExpertsUp, hidden, halves * width, Split::Columns, halves, arrived),
        );
        self.push(Part::Experts, Op::Pointwise(self.activation(), inside)).is_rerun = true;
        self.push(Part::Experts, routed(Module::ExpertsDown, width, hidden, Split::Rows, 1, inside))
            .saves_rerun = true;
    }
}

fn linear(module: Module, rows: u64, columns: u64, split: Split) -> Linear {
    let matrix = Matrix { rows, columns, split };
    Linear {
        matrix,
        route: None,
        expert_biases: 0,
        projections: vec![Projection { module, matrix, fused: 1 }],
        saves: None,
    }
}

/// One product for several projections, which a family stores together as `whole`, or apart.
fn fused(whole: Module, rows: u64, parts: &[(Module, u64)]) -> Linear {
    let mut fused = linear(whole, rows, parts.iter().map(|part| part.1).sum(), Split::Columns);
    for &(module, columns) in parts {
        fused.projections.extend(linear(module, rows, columns, Split::Columns).projections);
    }
    fused
}
