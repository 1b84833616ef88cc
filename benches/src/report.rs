//! What `bench` prints: progress on standard error, and results as tables or JSON lines.

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) const MIB: f64 = 1_048_576.0;

/// Rounds to two decimals, since a run is no more precise than that.
pub(crate) fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

pub(crate) struct Report {
    json: bool,
    /// The tables so far, each with its column names. Rows with the same columns share a table.
    tables: Vec<(Vec<String>, Table)>,
}

impl Report {
    pub(crate) fn new(json: bool) -> Self {
        Self { json, tables: Vec::new() }
    }

    /// A bar that shows only on a terminal, and goes when it is dropped.
    pub(crate) fn progress(&self, label: String, steps: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg:32} {bar:40} {elapsed}")
            .expect("the template is valid");
        ProgressBar::new(steps)
            .with_style(style)
            .with_message(label)
            .with_finish(ProgressFinish::AndClear)
    }

    pub(crate) fn row(&mut self, row: &impl Serialize) -> Result<()> {
        if self.json {
            println!("{}", serde_json::to_string(row)?);
        } else {
            self.tabulate(serde_json::from_value(serde_json::to_value(row)?)?);
        }
        Ok(())
    }

    /// Adds a row to the table for its columns. A list within the row gets a table of its own.
    fn tabulate(&mut self, row: Map<String, Value>) {
        let (lists, cells): (Map<_, _>, Map<_, _>) =
            row.into_iter().partition(|(_, value)| value.is_array());
        let columns: Vec<_> = cells.keys().cloned().collect();
        let at = self.tables.iter().position(|(known, _)| *known == columns).unwrap_or_else(|| {
            let mut table = Table::new();
            table.load_preset(presets::ASCII_MARKDOWN).set_header(&columns);
            table
                .column_iter_mut()
                .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
            self.tables.push((columns, table));
            self.tables.len() - 1
        });
        self.tables[at].1.add_row(
            cells
                .values()
                .map(|cell| cell.as_str().map_or_else(|| cell.to_string(), str::to_owned)),
        );
        let nested =
            lists.values().filter_map(Value::as_array).flatten().filter_map(Value::as_object);
        nested.for_each(|row| self.tabulate(row.clone()));
    }

    pub(crate) fn finish(self) {
        self.tables.iter().for_each(|(_, table)| println!("{table}\n"));
    }
}
