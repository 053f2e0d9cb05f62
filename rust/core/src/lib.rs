//! The algorithms and cost models of loadmaster. No Python types and no I/O.

mod arithmetic;
pub mod batches;
pub mod cancel;
pub mod hardware;
pub mod model;
pub mod partition;
mod random;
pub mod training;
mod work;
/// TEMPORARY
pub fn tune(name: &str, default: f64) -> f64 {
    static V: std::sync::LazyLock<Vec<(String, f64)>> = std::sync::LazyLock::new(|| {
        std::env::vars()
            .filter_map(|(k, v)| Some((k.strip_prefix("T_")?.to_string(), v.parse().ok()?)))
            .collect()
    });
    V.iter().find(|x| x.0 == name).map_or(default, |x| x.1)
}
