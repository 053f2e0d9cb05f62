//! What training the model takes, whatever the layout.

use crate::model::{Layer, keys_seen};
use crate::training::job::Job;

/// The parameters that the optimizer updates.
pub fn trainable_parameters(job: &Job) -> u64 {
    job.model.counts().total
}

/// The arithmetic that the model needs, forward and backward: no recomputation, padding or masked attention.
pub fn model_flops_per_token(job: &Job) -> f64 {
    let (model, seq_len) = (&job.model, job.seq_len as f64);
    let multiplies = |layer: &Layer, hidden: u64, keys: f64| {
        layer.multiplies_per_token(hidden) as f64 + layer.attention.multiplies_per_pair() as f64 * keys
    };
    let text = |layer: &Layer| multiplies(layer, model.hidden, job.keys_seen(layer.attention.window, 1));
    let head = (model.vocab * model.hidden) as f64;
    let further = text(job.last_layer()) + head + (2 * model.hidden * model.hidden) as f64;
    let patches = job.image_patches as f64;
    let vision = model.vision.map_or(0.0, |tower| {
        let keys = keys_seen(tower.layer.attention.window, patches, false);
        tower.depth as f64 * multiplies(&tower.layer, tower.hidden, keys) * patches / seq_len
    });
    6.0 * (model.layers().map(text).sum::<f64>() + head + model.mtp_layers as f64 * further + vision)
}
