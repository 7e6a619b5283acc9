//! Renders a report. Names come from users' files, so every renderer keeps them plain text.

mod accuracy;
mod columns;
mod decoding;
mod html;
mod json;
mod junit;
mod markdown;
mod table;
mod terminal;
mod tuning;

pub use columns::one_line;
pub use html::write_html;
pub use json::{json_schema, write_json};
pub use junit::write_junit;
pub use markdown::write_markdown;
pub use table::write_csv;
#[cfg(feature = "parquet")]
pub use table::write_parquet;
pub use terminal::{finding_with_nodes, plain, terminal};
