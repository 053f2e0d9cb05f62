//! Headers written byte by byte, whole, cut short and altered.

use proptest::prelude::*;
use proptest::sample::Index;

use super::gguf::{Metadata, Value};
use super::names::{Part, Role, role};
use super::{HeaderError, Sizes, Start, Tally, gguf, safetensors};
use crate::random::tests::seeded;

/// A header, and the size of the file that it starts.
#[derive(Clone, Debug)]
struct File {
    header: Vec<u8>,
    bytes: u64,
    is_gguf: bool,
}

impl File {
    fn read(&self) -> Result<(Sizes, Metadata), HeaderError> {
        let (start, mut tally) = (Start { bytes: &self.header, file_bytes: self.bytes }, Tally::default());
        let metadata = if self.is_gguf {
            gguf::read(start, &mut tally)?
        } else {
            safetensors::read(start, &mut tally).map(|()| Metadata::new())?
        };
        Ok((tally.sizes(), metadata))
    }
}

fn json_file(json: &str, data_bytes: u64) -> File {
    let header = [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    File { bytes: header.len() as u64 + data_bytes, header, is_gguf: false }
}

/// Each tensor is a name and a number of 32-byte rows.
fn safetensors_file(tensors: &[(String, u64)]) -> File {
    let (mut entries, mut end) = (vec![r#""__metadata__":{"format":"pt"}"#.to_owned()], 0);
    for (name, rows) in tensors {
        let offsets = [end, end + 32 * rows];
        entries.push(format!(r#""{name}":{{"dtype":"F32","shape":[{rows},8],"data_offsets":{offsets:?}}}"#));
        end = offsets[1];
    }
    json_file(&format!("{{{}}}", entries.join(",")), end)
}

fn gguf_file(tensors: &[(String, u64)]) -> File {
    let (short, long) = (|n: u32| n.to_le_bytes().to_vec(), |n: u64| n.to_le_bytes().to_vec());
    let text = |text: &str| [long(text.len() as u64), text.into()].concat();
    let keys = [
        [text("general.architecture"), short(8), text("toy")].concat(),
        [text("toy.block_count"), short(4), short(3)].concat(),
        [text("toy.shift"), short(5), (-2_i32).to_le_bytes().into()].concat(),
        [text("toy.epsilon"), short(6), 0.5_f32.to_le_bytes().into()].concat(),
        [text("toy.heads"), short(9), short(4), long(2), short(0), short(8)].concat(),
        [text("tokens"), short(9), short(8), long(2), text("a"), text("bc")].concat(),
    ];
    let counts = [long(tensors.len() as u64), long(keys.len() as u64)].concat();
    let (mut header, mut end) = ([b"GGUF".into(), short(3), counts, keys.concat()].concat(), 0);
    for (name, rows) in tensors {
        header.extend([text(name), short(2), long(8), long(*rows), short(0), long(end)].concat());
        end += 32 * rows;
    }
    File { bytes: (header.len() as u64).next_multiple_of(32) + end, header, is_gguf: true }
}

fn tensors() -> impl Strategy<Value = Vec<(String, u64)>> {
    let name =
        "(token_embd|output|output_norm|wpe|visual|rope|blk\\.[0-3]\\.(attn_q|ffn_up_exps|experts\\.[0-3]))";
    prop::collection::btree_map(name, 1..1_u64 << 30, 1..12).prop_map(|sizes| sizes.into_iter().collect())
}

fn file() -> impl Strategy<Value = File> {
    prop_oneof![tensors().prop_map(|all| safetensors_file(&all)), tensors().prop_map(|all| gguf_file(&all))]
}

fn sum_of_parts(sizes: &Sizes) -> u64 {
    let layers =
        sizes.layers.iter().map(|layer| layer.dense_bytes + layer.separate_bytes + layer.stacked_bytes);
    let (input, head) = (
        sizes.token_bytes + sizes.input_bytes + sizes.lookup_bytes,
        sizes.head_bytes + sizes.beside_head_bytes,
    );
    input + head + sizes.unused_bytes + sizes.other_bytes + layers.sum::<u64>()
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn both_formats_count_every_byte_once(tensors in tensors()) {
        let (sizes, _) = safetensors_file(&tensors).read().unwrap();
        prop_assert_eq!(sum_of_parts(&sizes), tensors.iter().map(|(_, rows)| 32 * rows).sum::<u64>());
        prop_assert_eq!(sizes, gguf_file(&tensors).read().unwrap().0);
    }

    #[test]
    fn a_part_of_a_header_asks_for_more_but_not_too_much(mut file in file(), at: Index) {
        let whole = file.header.len();
        file.header.truncate(at.index(whole));
        let Err(HeaderError::Incomplete(needed)) = file.read() else { panic!("{:?}", file.read()) };
        prop_assert!((file.header.len() + 1..=whole).contains(&(needed as usize)));
    }

    #[test]
    fn a_file_cut_in_its_header_is_called_cut_off(mut file in file(), at: Index) {
        file.header.truncate(1 + at.index(file.header.len() - 1));
        file.bytes = file.header.len() as u64;
        prop_assert!(matches!(file.read(), Err(HeaderError::HeaderCutOff { .. })), "{:?}", file.read());
    }

    #[test]
    fn a_file_cut_in_its_data_is_called_cut_off(mut file in file(), lost: Index) {
        file.bytes -= 1 + lost.index(file.bytes as usize - file.header.len()) as u64;
        prop_assert!(matches!(file.read(), Err(HeaderError::DataCutOff { .. })), "{:?}", file.read());
    }

    #[test]
    fn an_altered_header_is_refused_or_claims_no_more_than_its_file(
        mut file in file(),
        changes in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9', Just(0xff)], 1..9_usize), 1..4),
        is_huge: bool,
    ) {
        for (at, byte, run) in changes {
            let at = at.index(file.header.len());
            file.header.iter_mut().skip(at).take(run).for_each(|old| *old = byte);
        }
        file.bytes = if is_huge { u64::MAX } else { file.bytes };
        match file.read() {
            Ok((sizes, _)) => {
                prop_assert_eq!(sum_of_parts(&sizes), sizes.total_bytes);
                prop_assert!(sizes.total_bytes < file.bytes.min(1 << 60));
            }
            Err(HeaderError::Incomplete(needed)) => {
                prop_assert!(needed > file.header.len() as u64 && needed <= file.bytes.min(super::MAX_HEADER_BYTES));
            }
            Err(fault) => prop_assert!(!fault.to_string().contains('\n') && fault.to_string().len() < 2000),
        }
    }
}

#[test]
fn gguf_keeps_the_metadata_that_can_bear_on_sizes() {
    let expected = [
        ("general.architecture", Value::Text("toy".into())),
        ("toy.block_count", Value::Whole(3)),
        ("toy.shift", Value::Whole(-2)),
        ("toy.heads", Value::List(vec![0, 8])),
        ("tokens", Value::Skipped { length: 2 }),
    ];
    assert_eq!(gguf_file(&[]).read().unwrap().1, expected.map(|(key, value)| (key.to_owned(), value)).into());
}

#[test]
fn a_layer_has_the_median_of_its_experts() {
    let expert = |(number, rows)| (format!("layers.0.mlp.experts.{number}.weight"), rows);
    let median = |rows: &[u64]| {
        let tensors: Vec<_> = rows.iter().copied().enumerate().map(expert).collect();
        safetensors_file(&tensors).read().unwrap().0.layers[0].median_bytes / 32
    };
    assert_eq!([median(&[90, 1, 5]), median(&[90, 1, 5, 7])], [5, 6]);
}

#[test]
fn each_fault_of_a_safetensors_header_is_named() {
    for (json, words) in [
        ("[]", "a mapping of names to tensors"),
        (r#"{"a":7}"#, "\"a\": invalid type"),
        (r#"{"a":{}}"#, "missing field `data_offsets`"),
        (r#"{"a":{"data_offsets":[9,1]}}"#, "run backwards"),
        (r#"{"a":{"data_offsets":[-1,1]}}"#, "-1"),
        (r#"{"a":{"data_offsets":[0,18446744073709551615]}}"#, "is cut off"),
        (r#"{"a":{"data_offsets":[0,9]},"b":{"data_offsets":[0,9]}}"#, "overlap"),
        (r#"{"h.4096.a":{"data_offsets":[0,9]}}"#, "4096 as the number of a layer"),
        (r#"{"h.0.experts.65536":{"data_offsets":[0,9]}}"#, "65536 as the number of an expert"),
    ] {
        let message = json_file(json, 10).read().unwrap_err().to_string();
        assert!(message.contains(words), "{json}: {message}");
    }
}

#[test]
fn names_outside_the_experts_have_their_roles() {
    for (name, expected) in [
        ("model.language_model.embed_tokens.weight", Role::Tokens),
        ("backbone.embeddings.weight", Role::Tokens),
        ("transformer.wpe.weight", Role::Input),
        ("model.layers.1.ple.ngram_embedding.weight", Role::Lookup),
        ("layers.1.engram.embed.scale", Role::Lookup),
        ("per_layer_token_embd.weight", Role::Lookup),
        ("language_model.lm_head.scales", Role::Head),
        ("lm_head.bias", Role::BesideHead),
        ("lm_head.dense.weight", Role::BesideHead),
        ("transformer.w.weight", Role::Tokens),
        ("model.embeddings.norm.weight", Role::Input),
        ("decoder.weight", Role::Head),
        ("model.decoder.project_in.weight", Role::Other),
        ("model.norm.weight", Role::BesideHead),
        ("rope_freqs.weight", Role::Other),
        ("model.visual.blocks.3.attn.qkv.weight", Role::Unused),
        ("v.blk.3.attn_q.weight", Role::Unused),
        ("mtp.layers.0.mlp.experts.1.up_proj.weight", Role::Unused),
        ("transformer.h.2.attn.bias", Role::Unused),
        ("transformer.h.2.attn.c_attn.bias", Role::Layer(2, Part::Dense)),
        ("blk.7.attn_output.weight", Role::Layer(7, Part::Dense)),
    ] {
        assert_eq!(role(name), expected, "{name}");
    }
}
