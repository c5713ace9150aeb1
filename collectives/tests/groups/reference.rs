//! Reductions done serially, an element at a time, in `i128` and `f64`.

use actix_collectives::{Dtype, Reduction, bf16, f16};
use fastrand::Rng;

pub const INTEGERS: [Dtype; 8] = [
    Dtype::U8,
    Dtype::U16,
    Dtype::U32,
    Dtype::U64,
    Dtype::I8,
    Dtype::I16,
    Dtype::I32,
    Dtype::I64,
];
pub const FLOATS: [Dtype; 4] = [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64];
const REDUCTIONS: [Reduction; 8] = {
    use Reduction::*;
    [Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor]
};

/// Every dtype with every reduction that it has.
pub fn kernels() -> Vec<(Dtype, Reduction)> {
    let mut kernels = Vec::new();

    for dtype in INTEGERS {
        kernels.extend(REDUCTIONS.map(|reduction| (dtype, reduction)));
    }
    // Floats lack the bitwise ones, which are last.
    for dtype in FLOATS {
        kernels.extend(REDUCTIONS[..5].iter().map(|reduction| (dtype, *reduction)));
    }

    kernels
}

pub fn push_float(bytes: &mut Vec<u8>, dtype: Dtype, value: f64) {
    match dtype {
        Dtype::F16 => bytes.extend(f16::from_f64(value).to_le_bytes()),
        Dtype::BF16 => bytes.extend(bf16::from_f64(value).to_le_bytes()),
        Dtype::F32 => bytes.extend((value as f32).to_le_bytes()),
        _ => bytes.extend(value.to_le_bytes()),
    }
}

pub fn float(dtype: Dtype, bytes: &[u8]) -> f64 {
    match dtype {
        Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
        Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
        Dtype::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => f64::from_le_bytes(bytes.try_into().unwrap()),
    }
}

fn integer(dtype: Dtype, bytes: &[u8]) -> i128 {
    let is_negative = INTEGERS[4..].contains(&dtype) && bytes[bytes.len() - 1] >= 0x80;
    bytes
        .iter()
        .rev()
        .fold(-i128::from(is_negative), |value, byte| {
            value << 8 | i128::from(*byte)
        })
}

/// Any integers, or floats of which seven have an exact sum and product in any order.
pub fn elements(rng: &mut Rng, dtype: Dtype, count: usize) -> Vec<u8> {
    if INTEGERS.contains(&dtype) {
        return crate::world::random_bytes(count * dtype.size(), rng.u64(..));
    }

    let mut bytes = Vec::new();
    for _ in 0..count {
        let value = [-4.0, -2.0, -0.5, 0.25, 1.0, 2.0, 4.0][rng.usize(..7)];
        push_float(&mut bytes, dtype, value);
    }
    bytes
}

pub fn reduce(dtype: Dtype, reduction: Reduction, inputs: &[&[u8]]) -> Vec<u8> {
    let mut output = Vec::new();
    let size = dtype.size();
    let divisor = if reduction == Reduction::Average {
        inputs.len()
    } else {
        1
    };

    for at in (0..inputs[0].len()).step_by(size) {
        let column = inputs.iter().map(|input| &input[at..at + size]);

        if FLOATS.contains(&dtype) {
            let value = column
                .map(|bytes| float(dtype, bytes))
                .reduce(|a, b| match reduction {
                    Reduction::Product => a * b,
                    Reduction::Min => a.min(b),
                    Reduction::Max => a.max(b),
                    _ => a + b,
                });
            push_float(&mut output, dtype, value.unwrap() / divisor as f64);
        } else {
            let value = column
                .map(|bytes| integer(dtype, bytes))
                .reduce(|a, b| match reduction {
                    Reduction::Product => a.wrapping_mul(b),
                    Reduction::Min => a.min(b),
                    Reduction::Max => a.max(b),
                    Reduction::BitAnd => a & b,
                    Reduction::BitOr => a | b,
                    Reduction::BitXor => a ^ b,
                    _ => a + b,
                });
            output.extend(&(value.unwrap() / divisor as i128).to_le_bytes()[..size]);
        }
    }
    output
}
