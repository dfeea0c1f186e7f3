//! The figures of a run, as text and as JSON.

use serde_json::{Value, json};

use super::Case;
use crate::cli::values::show_size;
use crate::cli::{Format, Outcome};

#[derive(Clone, Copy)]
pub(super) enum Figure {
    RoundTripUs(f64),
    Collective { us: f64, ranks: usize, bus_factor: f64 },
    Gbps(f64),
}

pub(super) struct Row {
    pub case: Case,
    pub bytes: usize,
    pub figure: Figure,
}

pub(in crate::cli) fn thousandths(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

impl Row {
    fn gbps(&self, us: f64) -> f64 {
        self.bytes as f64 / us / 1e3
    }

    fn to_json(&self) -> Value {
        let (case, bytes) = (self.case.name(), self.bytes);
        match self.figure {
            Figure::RoundTripUs(us) => json!({ "case": case, "bytes": bytes, "us": thousandths(us) }),
            Figure::Collective { us, ranks, bus_factor } => json!({
                "case": case,
                "bytes": bytes,
                "us": thousandths(us),
                "ranks": ranks,
                "algbw_gbps": thousandths(self.gbps(us)),
                "busbw_gbps": thousandths(self.gbps(us) * bus_factor),
            }),
            Figure::Gbps(gbps) => json!({ "case": case, "bytes": bytes, "gbps": (gbps * 10.0).round() / 10.0 }),
        }
    }

    fn to_line(&self) -> String {
        let figure = match self.figure {
            Figure::RoundTripUs(us) => format!("{us:11.3} µs a round trip"),
            Figure::Collective { us, .. } if self.bytes == 0 => format!("{us:11.3} µs a call"),
            Figure::Collective { us, bus_factor, .. } => {
                let gbps = self.gbps(us);
                format!("{us:11.3} µs a call {gbps:8.2} GB/s algbw {:8.2} GB/s busbw", gbps * bus_factor)
            }
            Figure::Gbps(gbps) => format!("{gbps:11.1} GB/s"),
        };
        format!("{:<14}{:>12}{figure}", self.case.name(), show_size(self.bytes))
    }
}

pub(super) fn print(format: &Format, rows: &[Row], setting: &str) -> Outcome {
    format.print(&rows.iter().map(Row::to_json).collect(), || {
        [setting.to_owned()].into_iter().chain(rows.iter().map(Row::to_line)).collect()
    })
}
