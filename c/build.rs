fn main() {
    // Without a soname, a program records the path that the library had when it was linked.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libwarpring.so");
    // The monitor thread would outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
