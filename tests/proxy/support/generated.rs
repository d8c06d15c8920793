//! Holds the generated part of a page of the manual to the code.

const MARK: &str =
    "<!-- The rest is generated. To rewrite it: UPDATE_DOCS=1 cargo test reference -->\n";

pub fn assert_generated(page: &str, generated: &str) {
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = std::fs::read_to_string(&path).unwrap();
    let (written, found) = text.split_once(MARK).expect("the page should have its mark");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, [written, MARK, generated].concat()).unwrap();
    } else {
        assert!(found == generated, "docs/{page} is out of date. {MARK}");
    }
}
