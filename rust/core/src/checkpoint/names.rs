//! What a tensor is for, from its name. One set of rules serves Hugging Face's, MLX's and GGUF's names.

/// The part of a model that a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The token embedding, which a tied head shares.
    Tokens,
    /// Any other table that is only looked up: positions, token types.
    Input,
    /// Such a table that can be most of a model, so that engines may leave it in the file: n-grams, or rows for each layer.
    Lookup,
    /// The output head's own matrix.
    Head,
    /// The last norm, the head's bias, or a transform just before it.
    BesideHead,
    /// In the numbered layer.
    Layer(u64, Part),
    /// Not used to decode text.
    Unused,
    /// None of the above.
    Other,
}

/// The part of a layer that a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// What every token passes, routers and shared experts included.
    Dense,
    /// The numbered routed expert.
    Expert(u64),
    /// All routed experts, in one tensor.
    Stacked,
}

/// The role of the tensor with this name.
pub fn role(name: &str) -> Role {
    // Splitting bytes is faster than searching text for pieces this short.
    let mut words = name.as_bytes().split(|&byte| byte == b'.');
    let (mut previous, mut outside): (&[u8], _) = (b"", Role::Other);
    while let Some(word) = words.next() {
        if let (b"layers" | b"layer" | b"blk" | b"blocks" | b"block" | b"h", Some(layer)) =
            (previous, number(word))
        {
            return in_layer(layer, words);
        }
        if is_unused(word, previous.is_empty()) {
            return Role::Unused;
        }
        outside = match (outside, word) {
            (Role::Head, b"bias" | b"dense" | b"norm" | b"layer_norm") => Role::BesideHead,
            (Role::Tokens, b"norm" | b"LayerNorm" | b"position_embeddings" | b"token_type_embeddings") => {
                Role::Input
            }
            // These two words name other things too, where more follows or another comes before.
            (Role::Other, b"w") if previous == b"transformer" => Role::Tokens,
            (Role::Other, b"weight") if previous == b"decoder" => Role::Head,
            (Role::Other, b"bias") if previous == b"decoder" => Role::BesideHead,
            (Role::Other, _) => outside_layers(word),
            _ => outside,
        };
        previous = word;
    }
    outside
}

/// Whether this matrix makes the keys (0) or the values (1) that a layer caches.
pub fn cached_projection(name: &str) -> Option<usize> {
    match name.strip_suffix(".weight")?.rsplit('.').next()? {
        "k_proj" | "project_k" => Some(0),
        "v_proj" | "project_v" => Some(1),
        _ => None,
    }
}

/// Digits alone. One that overflows is still a number, so that it is refused as too large.
fn number(word: &[u8]) -> Option<u64> {
    let append = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
    (!word.is_empty() && word.iter().all(u8::is_ascii_digit)).then(|| word.iter().fold(0, append))
}

/// Towers for images and sound, their projectors, and multi-token prediction.
fn is_unused(word: &[u8], is_first: bool) -> bool {
    const STARTS: [&[u8]; 8] =
        [b"vision", b"visual", b"audio", b"image", b"mtp", b"nextn", b"mm_", b"multi_modal"];
    match word {
        b"v" | b"a" | b"mm" => is_first,
        b"embed_vision" | b"embed_audio" | b"vit" | b"vpm" | b"mlp1" | b"connector" | b"resampler"
        | b"patch_merger" | b"talker" | b"code2wav" | b"token2wav" => true,
        _ => STARTS.iter().any(|start| word.starts_with(start)),
    }
}

fn outside_layers(word: &[u8]) -> Role {
    match word {
        b"token_embd" | b"embed_tokens" | b"tok_embeddings" | b"word_embeddings" | b"wte" | b"embed_in"
        | b"embed" | b"embedding" | b"input_embedding" | b"embeddings" => Role::Tokens,
        b"per_layer_token_embd" => Role::Lookup,
        b"position_embd" | b"token_types" | b"wpe" | b"embed_positions" | b"embed_tokens_per_layer" => {
            Role::Input
        }
        b"output" | b"lm_head" | b"head" | b"embed_out" | b"output_layer" | b"unembedding" => Role::Head,
        b"output_norm" | b"norm" | b"ln_f" | b"norm_f" | b"final_norm" | b"final_layernorm"
        | b"final_layer_norm" | b"embedding_norm" => Role::BesideHead,
        _ => Role::Other,
    }
}

/// From the words after the layer's number.
fn in_layer<'a>(layer: u64, words: impl Iterator<Item = &'a [u8]>) -> Role {
    let (mut previous, mut part): (&[u8], _) = (b"", Part::Dense);
    for word in words {
        if let (Part::Stacked, Some(expert)) = (part, number(word)) {
            return Role::Layer(layer, Part::Expert(expert));
        }
        match (previous, word) {
            (_, b"ngram_embedding" | b"engram_embd") | (b"engram", b"embed") => return Role::Lookup,
            // Buffers that old files hold and no engine loads.
            (b"attn" | b"attention", b"bias" | b"masked_bias") | (b"rotary_emb", b"inv_freq") => {
                return Role::Unused;
            }
            (_, b"shared_expert" | b"shared_experts" | b"router" | b"e_score_correction_bias") => {
                return Role::Layer(layer, Part::Dense);
            }
            (_, b"experts" | b"switch_mlp")
            | (b"block_sparse_moe" | b"mlp", b"input_linear" | b"output_linear")
            | (b"moe", b"gate_proj" | b"up_proj" | b"down_proj" | b"gate_up_proj")
            | (b"mlp", b"mlp1_weight" | b"mlp2_weight" | b"mlp1_bias" | b"mlp2_bias") => part = Part::Stacked,
            _ if is_gguf_experts(word) => part = Part::Stacked,
            _ => {}
        }
        previous = word;
    }
    Role::Layer(layer, part)
}

/// The same tensors as llama.cpp's `--n-cpu-moe` moves, biases and scales included.
fn is_gguf_experts(word: &[u8]) -> bool {
    let matrix = word
        .strip_prefix(b"ffn_")
        .and_then(|rest| rest.strip_suffix(b"_exps").or(rest.strip_suffix(b"_chexps")));
    matches!(matrix, Some(b"gate" | b"up" | b"down" | b"gate_up"))
}
