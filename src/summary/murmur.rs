//! MurmurHash3 as Apache DataSketches has it: the first half of the 128-bit hash, with seeds of 64 bits.
//! The libraries' versions take 32-bit seeds, and one at a time.

const C1: u64 = 0x87c3_7b91_1142_53d5;
const C2: u64 = 0x4cf5_ad43_2745_937f;

/// One hash for each seed. The value is mixed only once for all of them.
#[inline]
pub fn hashes<const N: usize>(value: &[u8], seeds: [u64; N]) -> [u64; N] {
    // Most values are numbers, and a known length makes for far less code.
    value.try_into().map_or_else(|_| of_any_length(value, seeds), |word: &[u8; 8]| of_any_length(word, seeds))
}

#[inline(always)]
fn of_any_length<const N: usize>(value: &[u8], seeds: [u64; N]) -> [u64; N] {
    let mix = |block: u128| {
        let (low, high) = (block as u64, (block >> 64) as u64);
        (low.wrapping_mul(C1).rotate_left(31).wrapping_mul(C2), high.wrapping_mul(C2).rotate_left(33).wrapping_mul(C1))
    };
    let ((blocks, tail), mut states) = (value.as_chunks(), seeds.map(|seed| (seed, seed)));
    for (low, high) in blocks.iter().map(|block| mix(u128::from_le_bytes(*block))) {
        for (a, b) in &mut states {
            *a = (*a ^ low).rotate_left(27).wrapping_add(*b).wrapping_mul(5).wrapping_add(0x52dc_e729);
            *b = (*b ^ high).rotate_left(31).wrapping_add(*a).wrapping_mul(5).wrapping_add(0x3849_5ab5);
        }
    }
    let ((low, high), length) = (mix(crate::packed::head(tail)), value.len() as u64);
    states.map(|(a, b)| {
        let (a, b) = (a ^ low ^ length, b ^ high ^ length);
        let a = a.wrapping_add(b);
        avalanche(a).wrapping_add(avalanche(b.wrapping_add(a)))
    })
}

#[inline]
fn avalanche(word: u64) -> u64 {
    let word = (word ^ word >> 33).wrapping_mul(0xff51_afd7_ed55_8ccd);
    let word = (word ^ word >> 33).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
    word ^ word >> 33
}
