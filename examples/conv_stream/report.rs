//! The table of results.

use crate::shape::{Batch, TAPS};

/// Seconds a frame.
pub struct Times {
    pub resident: f64,
    pub implicit: f64,
    pub explicit: f64,
}

pub fn print_heading() {
    println!("{:17}{:^30}{:^20}{:^25}{:>13}", "", "µs a frame", "GFLOP/s", "implicit's speed over", "column bytes");
    print!("{:>10}{:>7}{:>10}{:>10}{:>10}", "shape", "batch", "resident", "implicit", "explicit");
    println!("{:>10}{:>10}{:>10}{:>10}{:>18}  kernel", "implicit", "explicit", "resident", "explicit", "saved a frame");
}

pub fn print_row(Batch { shape, frames }: Batch, kernel: &str, Times { resident, implicit, explicit }: Times) {
    print!("{shape:>10}{frames:>7}{:>10.2}{:>10.2}{:>10.2}", resident * 1e6, implicit * 1e6, explicit * 1e6);
    print!("{:>10.0}{:>10.0}", shape.flop() / implicit / 1e9, shape.flop() / explicit / 1e9);
    println!("{:>9.2}x{:>9.2}x{:>18}  {kernel}", resident / implicit, explicit / implicit, TAPS * shape.bytes());
}

pub fn print_verdict() {
    println!("The results match the reference.");
}
