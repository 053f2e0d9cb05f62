//! The tensor types of ggml, as `ggml.h` numbers them and `ggml-common.h` lays their blocks out.

/// Weights are stored in blocks, each with its own scales.
#[derive(Clone, Copy, Debug)]
pub struct Type {
    /// Its number in a file.
    pub id: u64,
    /// Its usual name.
    pub name: &'static str,
    /// Weights in a block.
    pub block_elements: u64,
    /// The size of a block.
    pub block_bytes: u64,
}

const fn block(id: u64, name: &'static str, block_elements: u64, block_bytes: u64) -> Type {
    Type { id, name, block_elements, block_bytes }
}

/// Every type that llama.cpp reads. The gaps are types that it has dropped.
pub const TYPES: [Type; 36] = [
    block(0, "F32", 1, 4),
    block(1, "F16", 1, 2),
    block(2, "Q4_0", 32, 18),
    block(3, "Q4_1", 32, 20),
    block(6, "Q5_0", 32, 22),
    block(7, "Q5_1", 32, 24),
    block(8, "Q8_0", 32, 34),
    block(9, "Q8_1", 32, 36),
    block(10, "Q2_K", 256, 84),
    block(11, "Q3_K", 256, 110),
    block(12, "Q4_K", 256, 144),
    block(13, "Q5_K", 256, 176),
    block(14, "Q6_K", 256, 210),
    block(15, "Q8_K", 256, 292),
    block(16, "IQ2_XXS", 256, 66),
    block(17, "IQ2_XS", 256, 74),
    block(18, "IQ3_XXS", 256, 98),
    block(19, "IQ1_S", 256, 50),
    block(20, "IQ4_NL", 32, 18),
    block(21, "IQ3_S", 256, 110),
    block(22, "IQ2_S", 256, 82),
    block(23, "IQ4_XS", 256, 136),
    block(24, "I8", 1, 1),
    block(25, "I16", 1, 2),
    block(26, "I32", 1, 4),
    block(27, "I64", 1, 8),
    block(28, "F64", 1, 8),
    block(29, "IQ1_M", 256, 56),
    block(30, "BF16", 1, 2),
    block(34, "TQ1_0", 256, 54),
    block(35, "TQ2_0", 256, 66),
    block(39, "MXFP4", 32, 17),
    block(40, "NVFP4", 64, 36),
    block(41, "Q1_0", 128, 18),
    block(42, "Q2_0", 64, 18),
    block(43, "F8_E4M3", 1, 1),
];
