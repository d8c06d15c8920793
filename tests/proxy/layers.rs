//! The modules import one another only as the diagram in `docs/architecture.md` shows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// These decide things, so they must run in model time and give the same result each time.
const CORE: [&str; 9] =
    ["error", "json", "moriio", "openai", "fleet", "cache", "schedule", "report", "request"];
const OUTSIDE_WORLD: [&str; 8] = [
    "tokio",
    "hyper::",
    "zmq::",
    "std::fs",
    "std::thread",
    "Instant::now",
    ".elapsed()",
    "fastrand::u",
];

type Imports = BTreeMap<String, BTreeSet<String>>;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The code of a file or folder, without its tests.
fn code(path: &Path) -> String {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return String::new();
    }
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) => {
            let text = fs::read_to_string(path).unwrap();
            text.split("mod tests {").next().unwrap().to_owned()
        }
    }
}

fn modules() -> BTreeMap<String, String> {
    let paths = fs::read_dir(project("src")).unwrap().map(|entry| entry.unwrap().path());
    let named =
        paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), code(&path)));
    named.filter(|(name, _)| !["lib", "main", "properties"].contains(&name.as_str())).collect()
}

fn imports() -> Imports {
    let imported = |name: &str, code: &str| {
        assert!(
            !code.contains("crate::{"),
            "{name}: import one module a line, for this test to see"
        );
        let first_word = |path: &str| path.chars().take_while(char::is_ascii_lowercase).collect();
        code.split("crate::").skip(1).map(first_word).filter(|other| other != name).collect()
    };
    modules().iter().map(|(name, code)| (name.clone(), imported(name, code))).collect()
}

/// All that a module imports, directly or through others.
fn reach(imports: &Imports, from: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut next: Vec<&String> = imports[from].iter().collect();
    while let Some(module) = next.pop() {
        if found.insert(module.clone()) {
            next.extend(&imports[module]);
        }
    }
    found
}

#[test]
fn no_module_is_in_a_cycle_and_only_the_command_line_imports_the_wiring() {
    let imports = imports();
    for (module, imported) in &imports {
        assert!(!reach(&imports, module).contains(module), "{module} is in a cycle");
        assert!(!imported.contains("cli") && (module == "cli" || !imported.contains("commands")));
    }
    assert_eq!(imports["sim"], BTreeSet::new());
}

#[test]
fn the_core_has_no_io_clock_or_global_randomness() {
    let modules = modules();
    let imports = imports();
    for module in CORE {
        assert!(imports[module].iter().all(|other| CORE.contains(&other.as_str())), "{module}");
        for name in OUTSIDE_WORLD {
            assert!(!modules[module].contains(name), "{module} uses {name}");
        }
    }
}

#[test]
fn the_diagram_has_each_import_that_no_other_implies() {
    let imports = imports();
    let mut expected = BTreeSet::new();
    for (module, imported) in &imports {
        let implied: BTreeSet<_> =
            imported.iter().flat_map(|other| reach(&imports, other)).collect();
        expected.extend(imported.difference(&implied).map(|other| format!("{module} --> {other}")));
    }
    let page = fs::read_to_string(project("docs/architecture.md")).unwrap();
    let arrows = page.lines().filter(|line| line.contains(" --> "));
    assert_eq!(arrows.map(|line| line.trim().to_owned()).collect::<BTreeSet<_>>(), expected);
}
