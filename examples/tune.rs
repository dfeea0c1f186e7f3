use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use warpring::bindings::*;
use warpring::internals::Toolbox;
use warpring::{DType, Op};
fn main() {
    let a: Vec<String> = std::env::args().collect();
    let size: usize = a[1].parse().unwrap();
    if a.len() == 3 {
        let c: Vec<_> = (0..size).map(|r| std::process::Command::new(&a[0]).args([&a[1], &a[2], &r.to_string()]).spawn().unwrap()).collect();
        for mut c in c { c.wait().unwrap(); }
        return;
    }
    let rank: usize = a[3].parse().unwrap();
    let t = Duration::from_secs(60);
    let begun = Instant::now();
    let tools = Toolbox::new(0).unwrap();
    let mut host = DynamicGroup::join(&format!("tune{size}"), rank, size, t).unwrap();
    let mut g = host.for_streams(tools.gpu, t).unwrap();
    if rank == 0 { eprintln!("joined {size} in {:?}", begun.elapsed()); }
    let t = Duration::from_secs(2);
    let bufs = [128 << 20, 128 << 20, 16 << 20].map(|n| tools.alloc(n).unwrap());
    let [x, y, z] = [0, 1, 2].map(|i| tools.address(&bufs[i]));
    let stream = unsafe { tools.raw_stream() };
    for line in std::fs::read_to_string(&a[2]).unwrap().lines() {
        let w: Vec<_> = line.split_whitespace().collect();
        if w[0] != a[1] { continue; }
        let len = w[2].parse::<usize>().unwrap() << 10;
        TUNE.iter().for_each(|k| k.store(0, Relaxed));
        for kv in &w[3..] { let (k, v) = kv.split_once('=').unwrap(); TUNE[k.parse::<usize>().unwrap()].store(v.parse().unwrap(), Relaxed); }
        let s = |address, len| Span { address, len };
        let (kind, i, o) = match w[1] {
            "ar" | "norm" => (Kind::AllReduce, s(x, len), s(x, len)),
            "ag" => (Kind::AllGather, s(x, len / size), s(y, len)),
            "rs" => (Kind::ReduceScatter, s(x, len), s(y, len / size)),
            "aa" => (Kind::AllToAll, s(x, len), s(y, len)),
            _ => (Kind::Broadcast, s(x, len), s(x, len)),
        };
        let calls = ((64 << 20) / len).clamp(4, 100);
        let graph = tools.capture(|| {
            for _ in 0..calls { unsafe {
                if w[1] == "norm" {
                    g.run_rms_norm(&RmsNorm { dtype: DType::BF16, input: i, output: s(y, len), residual: s(z, len), weight: s(z + (15 << 20), 16384), eps: 1e-6 }, &stream, t)?;
                } else {
                    g.run(&Collective { kind, dtype: DType::BF16, op: Op::Sum, root: 0, inputs: &[i], outputs: &[o] }, &stream, t)?;
                }
            } }
            Ok(())
        }).unwrap();
        let mut times = vec![];
        for _ in 0..if len > 32 << 20 { 2 } else { 6 } {
            host.on_cpu("").unwrap().barrier(10 * t).unwrap();
            let begun = Instant::now();
            graph.launch().unwrap();
            tools.stream.synchronize().unwrap();
            times.push(begun.elapsed().as_secs_f64() * 1e6 / calls as f64);
        }
        g.check().unwrap_or_else(|e| panic!("{line}: {e}"));
        times.remove(0);
        times.sort_by(f64::total_cmp);
        if rank == 0 { println!("{line} : {:.2}", times[times.len() / 2]); }
    }
    host.on_cpu("").unwrap().barrier(10 * t).unwrap();
}
