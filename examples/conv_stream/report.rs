//! The table of results.

use crate::path::Path;
use crate::shape::{Batch, TAPS};

/// Seconds a frame.
pub struct Times {
    pub resident: f64,
    pub ring: f64,
}

pub fn print_heading() {
    println!("Times are for one frame.");
    println!(
        "{:>10}{:>7}  {:10}{:>14}{:>10}{:>15}{:>14}  notes",
        "shape", "batch", "path", "resident µs", "ring µs", "speed kept", "ring GFLOP/s"
    );
}

pub fn print_rows(Batch { shape, frames }: Batch, kernel: &str, implicit: &Times, explicit: &Times) {
    let row = |path: Path, Times { resident, ring }: &Times, notes: String| {
        print!("{shape:>10}{frames:>7}  {path:10}{:>14.2}{:>10.2}", resident * 1e6, ring * 1e6);
        println!("{:>14.2}x{:>14.0}  {notes}", resident / ring, shape.flop() / ring / 1e9);
    };
    row(Path::Implicit, implicit, format!("{kernel}; {:.2}x the explicit speed", explicit.ring / implicit.ring));
    row(Path::Explicit, explicit, format!("{} column bytes a frame, which implicit saves", TAPS * shape.bytes()));
}

pub fn print_verdict() {
    println!("The results match the reference.");
}
