//! The artifact's nodes, which ours stand for, and sets of them.

use std::ops::{BitAnd, BitOr, Sub};

use fixedbitset::FixedBitSet;

/// One of an artifact's nodes. Every graph that is rewritten from the artifact has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OriginId(pub(crate) u32);

impl OriginId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Not numbered yet: a builder does that when it finishes.
impl Default for OriginId {
    fn default() -> Self {
        Self(u32::MAX)
    }
}

/// What an artifact's node is, and for an operator, whose set it is from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Class {
    Input,
    Parameter,
    /// A buffer or a constant.
    #[default]
    Stored,
    Torch,
    Onnx,
    Tosa,
    LiteRt,
    Xnnpack,
}

impl Class {
    /// Whether its images have their channels last.
    pub fn is_channels_last(self) -> bool {
        matches!(self, Self::Tosa | Self::LiteRt | Self::Xnnpack)
    }

    pub fn is_operator(self) -> bool {
        !matches!(self, Self::Input | Self::Parameter | Self::Stored)
    }
}

/// The artifact's node that one or more of our nodes stand for.
#[derive(Clone, Debug, Default, Eq, serde::Serialize, serde::Deserialize)]
pub struct Origin {
    /// Unique in the artifact.
    pub name: String,
    /// The artifact's operator, such as `aten.linear.default`, or `input`, `parameter`, `buffer` or `constant`.
    pub op: String,
    /// A dotted path; empty for the root.
    pub module: String,
    /// `file:line: code`
    pub source: Option<String>,
    /// The attributes or arguments that the artifact states, by its own names and as it writes them.
    #[serde(skip)]
    pub settings: Vec<(String, String)>,
    #[serde(skip)]
    pub class: Class,
    #[serde(skip)]
    pub id: OriginId,
}

/// Two artifacts number the same node differently, so the number does not count.
impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.op, &self.module, &self.source) == (&other.name, &other.op, &other.module, &other.source)
    }
}

/// Whether an operator's `name` is one of the words of `list`.
pub fn is_among(name: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|own| own == name)
}

/// The end of a long name or path, which is the part that tells it from others.
pub fn shortened(text: &str, width: usize) -> String {
    let excess = text.chars().count().saturating_sub(width);
    if excess == 0 { text.to_owned() } else { format!("..{}", text.chars().skip(excess + 2).collect::<String>()) }
}

/// A node's name as a sentence has it. A converter's names may run to hundreds of characters.
pub fn in_a_sentence(name: &str) -> String {
    shortened(name, 72)
}

impl Origin {
    pub fn new(class: Class, name: impl Into<String>, op: impl Into<String>) -> Self {
        Self { name: name.into(), op: op.into(), class, ..Self::default() }
    }

    pub fn input(name: impl Into<String>) -> Self {
        Self::new(Class::Input, name, "input")
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// The operator without namespace, overload or in-place mark: `add` for `aten.add_.Tensor`.
    pub fn short_op(&self) -> &str {
        self.op.split('.').nth(1).unwrap_or(&self.op).trim_matches('_')
    }
}

/// Some of one artifact's nodes.
#[derive(Clone, Debug, Default)]
pub struct NodeSet(FixedBitSet);

impl NodeSet {
    /// Says whether the node is new.
    pub fn insert(&mut self, node: OriginId) -> bool {
        self.0.grow(node.index() + 1);
        !self.0.put(node.index())
    }

    pub fn contains(&self, node: OriginId) -> bool {
        self.0.contains(node.index())
    }

    pub fn len(&self) -> usize {
        self.0.count_ones(..)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_clear()
    }

    /// In the artifact's order.
    pub fn iter(&self) -> impl Iterator<Item = OriginId> {
        self.0.ones().map(|index| OriginId(index as u32))
    }
}

/// Whatever room each has.
impl PartialEq for NodeSet {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0) && other.0.is_subset(&self.0)
    }
}

impl Extend<OriginId> for NodeSet {
    fn extend<I: IntoIterator<Item = OriginId>>(&mut self, nodes: I) {
        for node in nodes {
            self.insert(node);
        }
    }
}

impl FromIterator<OriginId> for NodeSet {
    fn from_iter<I: IntoIterator<Item = OriginId>>(nodes: I) -> Self {
        let mut set = Self::default();
        set.extend(nodes);
        set
    }
}

impl BitOr for &NodeSet {
    type Output = NodeSet;

    fn bitor(self, other: Self) -> NodeSet {
        NodeSet(&self.0 | &other.0)
    }
}

impl BitAnd for &NodeSet {
    type Output = NodeSet;

    fn bitand(self, other: Self) -> NodeSet {
        NodeSet(&self.0 & &other.0)
    }
}

impl Sub for &NodeSet {
    type Output = NodeSet;

    fn sub(self, other: Self) -> NodeSet {
        let mut rest = self.0.clone();
        rest.difference_with(&other.0);
        NodeSet(rest)
    }
}
