//! Each sample's class, from a CSV file, a folder of classes, or the lines of a JSON Lines file.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use driftscope_formats::samples_in;
use driftscope_graph::{ErrorKind, did_you_mean};

use crate::Error;
use crate::classes::Classes;
use crate::sentences::{is_json_lines, read_sentences};
use crate::setup::{file_name, read_text};

const FILE_COLUMNS: [&str; 8] = ["file", "filename", "file name", "path", "file path", "filepath", "image", "sample"];
const LABEL_COLUMNS: [&str; 5] = ["label", "class", "target", "category", "class id"];
const SEPARATORS: [u8; 4] = *b",;\t|";

struct Entry {
    /// The parts of the file's path, the last first.
    parts: Vec<String>,
    label: String,
    /// Where it is stated, for an error.
    place: String,
}

pub struct Labels {
    path: PathBuf,
    entries: Vec<Entry>,
    /// The entries by their files' names, as they are given.
    by_name: HashMap<String, Vec<usize>>,
}

fn parts_of(path: &str) -> Vec<String> {
    path.trim().to_lowercase().rsplit(['/', '\\']).filter(|part| !["", "."].contains(part)).map(str::to_owned).collect()
}

/// A spreadsheet writes 3 as `3.0`, `3,00` or `3E+00`. A thousand with a separator is not read as one.
fn as_index(label: &str) -> Option<usize> {
    let has_thousands = label.split_once(['.', ',']).is_some_and(|(_, rest)| rest.len() == 3);
    let number: f64 = label.replace(',', ".").parse().ok()?;
    (number >= 0.0 && number.fract() == 0.0 && !has_thousands).then_some(number as usize)
}

fn of_csv(text: &str) -> Result<Vec<Entry>, String> {
    let rows_by = |separator: u8| {
        let mut reader = csv::ReaderBuilder::new();
        let reader = reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        Vec::from_iter(reader.from_reader(text.as_bytes()).into_records().flatten())
    };
    let columns = |row: &csv::StringRecord| {
        let named = |name: &&str| {
            row.iter().position(|own| own.trim_matches('"').to_lowercase().replace(['_', '-'], " ") == *name)
        };
        FILE_COLUMNS.iter().find_map(named).zip(LABEL_COLUMNS.iter().find_map(named))
    };
    let with_header = SEPARATORS.into_iter().map(rows_by).find_map(|mut rows| {
        let (at, found) = rows.iter().enumerate().find_map(|(at, row)| Some((at, columns(row)?)))?;
        Some((rows.split_off(at + 1), found))
    });
    let (rows, (file, label)) = with_header.ok_or("expected a CSV file with the columns `file` and `label`")?;
    let mut entries = Vec::new();
    for row in rows.iter().filter(|row| columns(row).is_none()) {
        let [name, label] = [file, label].map(|at| row.get(at).unwrap_or_default().trim_matches('"'));
        let place = format!("line {}", row.position().map_or(0, csv::Position::line));
        if !name.is_empty() && !label.is_empty() {
            entries.push(Entry { parts: parts_of(name), label: label.to_owned(), place });
        }
    }
    Ok(entries)
}

fn of_folder(folder: &Path, prefers_media: bool) -> Result<Vec<Entry>, Error> {
    let (files, _) = samples_in(folder, prefers_media).map_err(Error::of)?;
    let entry = |file: &PathBuf| {
        let inside = file.strip_prefix(folder).ok().filter(|inside| inside.iter().count() > 1)?;
        let label = inside.iter().next()?.to_string_lossy().into_owned();
        Some(Entry { parts: parts_of(&inside.to_string_lossy()), place: format!("folder `{label}`"), label })
    };
    Ok(files.iter().filter_map(entry).collect())
}

impl Labels {
    pub fn read(path: &Path, prefers_media: bool) -> Result<Self, Error> {
        let entries = if path.is_dir() {
            of_folder(path, prefers_media)?
        } else if is_json_lines(path) {
            let entry = |line: usize, label| Entry {
                parts: parts_of(&format!("{}:{line}", file_name(path))),
                label,
                place: format!("line {line}"),
            };
            read_sentences(path)?.into_iter().filter_map(|own| Some(entry(own.line, own.label?))).collect()
        } else {
            of_csv(read_text(path)?.trim_start_matches('\u{feff}')).map_err(|problem| Error::in_file(path, problem))?
        };
        if entries.is_empty() {
            return Err(Error::in_file(
                path,
                "it labels no sample; expected rows of a file and a label, or a subfolder for each class",
            ));
        }
        let mut by_name = HashMap::<String, Vec<usize>>::new();
        for (at, entry) in entries.iter().enumerate() {
            by_name.entry(entry.parts.first().cloned().unwrap_or_default()).or_default().push(at);
        }
        Ok(Self { path: path.to_owned(), entries, by_name })
    }

    fn problem(&self, problem: String) -> Error {
        Error::in_file(&self.path, problem).with_kind(ErrorKind::Mismatch)
    }

    /// The names in sorted order, as torchvision numbers a folder's classes, if those are all of the model's `count`.
    pub fn own_classes(&self, count: Option<usize>) -> Option<Classes> {
        let names = BTreeSet::from_iter(self.entries.iter().map(|entry| entry.label.clone()));
        let are_names = names.iter().all(|name| as_index(name).is_none());
        (are_names && Some(names.len()) == count).then(|| Classes::new(names.into_iter().collect()))
    }

    fn class_of(
        &self,
        Entry { label, place, .. }: &Entry,
        classes: &Classes,
        count: Option<usize>,
    ) -> Result<usize, Error> {
        let problem = match (&classes.called(label)[..], as_index(label)) {
            (&[class], _) | (&[], Some(class)) if count.is_none_or(|count| class < count) => return Ok(class),
            (&[_], _) | (&[], Some(_)) => {
                format!("is beyond the model's {} classes, which count from 0", count.unwrap_or(0))
            }
            (&[], None) if classes.count() == 0 => {
                "is no class's index; give the classes' names with --classes".to_owned()
            }
            (&[], None) => format!("is none of the model's classes{}", did_you_mean(label, classes.names())),
            (several, _) => format!("names the classes {several:?}; give its index"),
        };
        Err(self.problem(format!("{place}: the label `{label}` {problem}")))
    }

    /// Of the entries with the file's name, or that without its extension, those that share most of its path decide.
    pub fn class(&self, file: &str, classes: &Classes, count: Option<usize>) -> Result<Option<usize>, Error> {
        let parts = parts_of(file);
        let name = parts.first().map_or("", String::as_str);
        let namesakes =
            self.by_name.get(name).or(self.by_name.get(name.rsplit_once('.').map_or(name, |(stem, _)| stem)));
        let namesakes = Vec::from_iter(namesakes.into_iter().flatten().map(|&at| &self.entries[at]));
        let shared =
            |entry: &Entry| entry.parts.iter().zip(&parts).skip(1).take_while(|(own, other)| own == other).count();
        let most = namesakes.iter().map(|entry| shared(entry)).max();
        let mut found = None::<(usize, &Entry)>;
        for entry in namesakes.iter().filter(|entry| Some(shared(entry)) == most) {
            let class = self.class_of(entry, classes, count)?;
            if let Some((_, earlier)) = found.replace((class, entry)).filter(|(earlier, _)| *earlier != class) {
                return Err(
                    self.problem(format!("{} and {} give `{file}` different labels", earlier.place, entry.place))
                );
            }
        }
        Ok(found.map(|(class, _)| class))
    }

    pub fn none_matches(&self, file: &str) -> Error {
        let own = self.entries[0].parts.first().map_or("", String::as_str);
        self.problem(format!(
            "it labels none of the samples: it has files such as `{own}`, and the first sample is `{file}`"
        ))
    }
}
