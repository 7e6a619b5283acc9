//! Element types, and the one place that dispatches on them.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates `$body` with `$T` bound to the Rust type that stores `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body, Bool: $crate::Bool, I8: i8, U8: u8, I16: i16, U16: u16,
            I32: i32, I64: i64, F16: $crate::f16, BF16: $crate::bf16, F32: f32, F64: f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($name:ident: $type:ty),*) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// Like [`with_element`], for code that only moves elements: `$T` is the unsigned integer of the same width.
#[macro_export]
macro_rules! with_width {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_width!(@arms $dtype, $T, $body, 1 => u8, 2 => u16, 4 => u32, _ => u64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($size:pat => $type:ty),*) => {
        match $dtype.size() {
            $($size => {
                type $T = $type;
                $body
            })*
        }
    };
}

impl DType {
    /// Bytes an element.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The least and greatest value of an integer or boolean type.
    pub fn integer_range(self) -> Option<(i64, i64)> {
        Some(match self {
            Self::Bool => (0, 1),
            Self::I8 => (i8::MIN.into(), i8::MAX.into()),
            Self::U8 => (0, u8::MAX.into()),
            Self::I16 => (i16::MIN.into(), i16::MAX.into()),
            Self::U16 => (0, u16::MAX.into()),
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::I64 => (i64::MIN, i64::MAX),
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 => return None,
        })
    }

    /// The greatest finite value.
    pub fn max_value(self) -> f64 {
        match (self, self.integer_range()) {
            (_, Some((_, max))) => max as f64,
            (Self::F16, _) => f16::MAX.into(),
            (Self::BF16, _) => bf16::MAX.into(),
            (Self::F32, _) => f32::MAX.into(),
            _ => f64::MAX,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I16 => "int16",
            Self::U16 => "uint16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        })
    }
}

/// A boolean as files store it: any byte but zero is true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

/// A Rust type that stores one [`DType`]. Conversions follow C: floats truncate, and integers wrap.
pub trait Element: Pod + Default + Send + Sync {
    const DTYPE: DType;
    const IS_FLOAT: bool;
    fn from_f64(value: f64) -> Self;
    fn from_i64(value: i64) -> Self;
    fn as_f64(self) -> f64;
    fn as_i64(self) -> i64;

    #[inline(always)]
    fn convert<T: Element>(self) -> T {
        if Self::IS_FLOAT { T::from_f64(self.as_f64()) } else { T::from_i64(self.as_i64()) }
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $is_float:expr, |$v:ident| $from_f64:expr, $from_i64:expr, $as_f64:expr, $as_i64:expr) => {
        #[allow(clippy::unnecessary_cast)]
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            const IS_FLOAT: bool = $is_float;
            #[inline(always)]
            fn from_f64($v: f64) -> Self {
                $from_f64
            }
            #[inline(always)]
            fn from_i64($v: i64) -> Self {
                $from_i64
            }
            #[inline(always)]
            fn as_f64(self) -> f64 {
                let $v = self;
                $as_f64
            }
            #[inline(always)]
            fn as_i64(self) -> i64 {
                let $v = self;
                $as_i64
            }
        }
    };
    (integers $($type:ty: $dtype:ident),*) => {
        $(element!($type, $dtype, false, |v| v as i64 as Self, v as Self, v as f64, v as i64);)*
    };
    (floats $($type:ty: $dtype:ident),*) => {
        $(element!($type, $dtype, true, |v| v as Self, v as Self, v as f64, v as i64);)*
    };
    (halves $($type:ty: $dtype:ident),*) => {
        $(element!($type, $dtype, true,
            |v| Self::from_f32(v as f32), Self::from_f32(v as f32), v.to_f32().into(), v.to_f32() as i64);)*
    };
}

element!(integers i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, i64: I64);
element!(floats f32: F32, f64: F64);
element!(halves f16: F16, bf16: BF16);
element!(Bool, Bool, false, |v| (v != 0.0).into(), (v != 0).into(), f64::from(u8::from(v.0 != 0)), i64::from(v.0 != 0));
