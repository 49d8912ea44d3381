//! The committed header must be what the source gives.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let path = root.join("include/flowhub.h");
    if std::env::var_os("FLOWHUB_WRITE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let is_current = std::fs::read(&path).unwrap() == generated;
    assert!(is_current, "include/flowhub.h is out of date; run `make -C bindings/c header`");
}
