//! PyTorch's operators in terms of ours.
//!
//! Each family has a table from names to functions that add nodes. In-place and `_copy` forms share the plain one's.

mod arranging;
mod attention;
mod call;
mod complex;
mod create;
mod derived;
mod elementwise;
mod experts;
mod indexing;
mod layers;
mod layout;
mod losses;
mod matrices;
mod ordering;
mod product;
mod quantized;
mod reduce;
mod scalar;
mod spacing;
mod special;
mod window;

pub use call::{Arg, Call, Declared};
use driftscope_graph::{Builder, ValueId};

use crate::error::Result;
use crate::term::{Term, Terms};

type One = fn(&mut Builder, &Call) -> Result<ValueId>;
type Many = fn(&mut Builder, &Call) -> Result<Vec<ValueId>>;
type Formula = for<'t> fn(&'t Terms, &Call) -> Result<Term<'t>>;
type Formulas = for<'t> fn(&'t Terms, &Call) -> Result<Vec<Term<'t>>>;

#[derive(Clone, Copy)]
enum Emitter {
    Formula(Formula),
    Formulas(Formulas),
    One(One),
    Many(Many),
}

/// How an operator's results and arguments share memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Aliasing {
    Fresh,
    /// The results are views of the first argument.
    View,
    /// Likewise, unless the type or the order in memory changes, or a copy is asked for.
    ViewIfAlike,
    /// The result is a view of the whole memory that the first argument lies in.
    Storage,
    /// The result is written to the first argument.
    InPlace,
    /// The values that follow the result are written to these arguments.
    Writes(&'static [&'static str]),
}

#[derive(Clone)]
pub struct Operator {
    /// Without the `aten` namespace, and without the mark of an in-place or copying form.
    name: String,
    emitter: Emitter,
    pub aliasing: Aliasing,
}

fn emitter(name: &str, overload: &str) -> Option<Emitter> {
    let many =
        [attention::many, indexing::many, layers::many, layout::many, quantized::many, scalar::many, window::many];
    let one = [
        arranging::one,
        attention::one,
        complex::one,
        create::one,
        elementwise::one,
        experts::one,
        indexing::one,
        layers::one,
        layout::one,
        product::one,
        quantized::one,
        reduce::one,
        scalar::one,
        window::one,
    ];
    let formulas = [matrices::formulas, ordering::formulas, spacing::formulas];
    let formula = [
        arranging::formula,
        derived::formula,
        losses::formula,
        matrices::formula,
        ordering::formula,
        spacing::formula,
        special::formula,
    ];
    let many = reduce::many(name, overload).or_else(|| many.iter().find_map(|find| find(name)));
    many.map(Emitter::Many)
        .or_else(|| one.iter().find_map(|find| find(name)).map(Emitter::One))
        .or_else(|| formula.iter().find_map(|find| find(name)).map(Emitter::Formula))
        .or_else(|| formulas.iter().find_map(|find| find(name)).map(Emitter::Formulas))
}

fn aliasing(name: &str) -> Aliasing {
    match name {
        "alias" | "detach" | "lift_fresh" | "view" | "_unsafe_view" | "view_as" | "expand" | "expand_as"
        | "broadcast_to" | "permute" | "transpose" | "swapaxes" | "t" | "numpy_T" | "mT" | "movedim" | "moveaxis"
        | "squeeze" | "unsqueeze" | "unflatten" | "select" | "slice" | "narrow" | "split" | "split_with_sizes"
        | "chunk" | "tensor_split" | "unbind" | "diagonal" | "unfold" | "dropout" | "feature_dropout" | "hsplit"
        | "vsplit" | "dsplit" | "atleast_1d" | "atleast_2d" | "atleast_3d" | "linalg_diagonal" | "mH" | "matrix_H"
        | "adjoint" | "alpha_dropout" | "swapdims" | "positive" | "resolve_conj" | "resolve_neg" => Aliasing::View,
        "reshape" | "reshape_as" | "resize_as" | "flatten" | "ravel" | "contiguous" | "to" | "type_as" => {
            Aliasing::ViewIfAlike
        }
        "as_strided" => Aliasing::Storage,
        "llama.update_cache" | "llama.update_cache_with_indices" => Aliasing::Writes(&["cache"]),
        "llama.sdpa_with_kv_cache" => Aliasing::Writes(&["key_cache", "value_cache"]),
        _ => Aliasing::Fresh,
    }
}

impl Operator {
    /// Whether it goes by places in memory, and not by indices.
    pub fn is_strided(&self) -> bool {
        self.name.starts_with("as_strided")
    }

    /// Takes `torch.ops.aten.add.Tensor`, or a Python function such as `_operator.add`.
    pub fn find(target: &str) -> Option<Self> {
        let operator =
            target.strip_prefix("torch.ops.").or_else(|| target.strip_prefix("executorch.exir.dialects.edge.ops."));
        let (name, overload) = match operator {
            Some(operator) => operator.rsplit_once('.')?,
            None => (target, ""),
        };
        let name = name.strip_prefix("aten.").unwrap_or(name);
        let form =
            |name: &str, aliasing| Some(Self { emitter: emitter(name, overload)?, name: name.to_owned(), aliasing });
        // Reshaping in place changes the tensor and not its memory, so later nodes read the result as a view.
        let in_place = |plain: &str| {
            form(plain, if aliasing(plain) == Aliasing::Fresh { Aliasing::InPlace } else { aliasing(plain) })
        };
        form(name, aliasing(name))
            .or_else(|| in_place(&format!("__{}", name.strip_prefix("__i")?)))
            .or_else(|| in_place(name.strip_suffix('_')?))
            .or_else(|| form(name.strip_suffix("_copy")?, Aliasing::Fresh))
    }
}
