//! The checked-in header is the one that the source gives.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(package.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(package.join("src/lib.rs"));
    let (path, mut generated) = (package.join("include/warpring.h"), Vec::new());
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("WARPRING_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(&path).unwrap() == generated,
        "warpring.h is stale; run `WARPRING_WRITE_HEADER=1 cargo test -p warpring-c --test header`"
    );
}
