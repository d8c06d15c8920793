//! The shape of the code: imports as `docs/design/architecture.md` draws them, no cycle at any depth, and
//! each type with a name of its own and its methods together.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// These decide things, so they must run in model time and give the same result each time.
const CORE: [&str; 13] = [
    "attempt", "cache", "error", "fleet", "health", "json", "moriio", "openai", "params",
    "replica", "report", "request", "schedule",
];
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

/// By paths such as `schedule::select::filter`.
type Modules = BTreeMap<String, String>;
type Imports = BTreeMap<String, BTreeSet<String>>;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Each file's code, without its tests and comments.
fn read_modules(path: &Path, name: &str, modules: &mut Modules) {
    for entry in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = entry.file_stem().unwrap().to_str().unwrap();
        let name = if stem == "mod" { name.into() } else { format!("{name}::{stem}") };
        if ["lib", "main", "properties", "tests"].contains(&stem) {
            continue;
        } else if entry.is_dir() {
            read_modules(&entry, &name, modules);
        } else if entry.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&entry).unwrap();
            let lines = text.split("mod tests {").next().unwrap().lines();
            let code: Vec<_> = lines.filter(|line| !line.trim().starts_with("//")).collect();
            modules.insert(name[2..].into(), code.join("\n"));
        }
    }
}

fn modules() -> Modules {
    let mut modules = Modules::new();
    read_modules(&project("src"), "", &mut modules);
    modules
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The names that follow any of `keywords`, at the start of a line.
fn defined<'a>(code: &'a str, keywords: &[&str]) -> Vec<&'a str> {
    let names = code.lines().filter_map(|line| {
        let mut words =
            line.split(' ').skip_while(|word| word.starts_with("pub") || *word == "async");
        keywords.contains(&words.next()?).then(|| words.next()?.split(|x| !is_in_name(x)).next())?
    });
    names.collect()
}

/// Every path into this crate that a module names, with `a::{b, c}` as two.
fn paths_in(module: &str, modules: &Modules) -> Vec<String> {
    let code = &modules[module];
    let mut paths = Vec::new();
    let mut rest = &code[..];
    while let Some(start) = rest.find(is_in_name) {
        let end =
            rest[start..].find(|x| !is_in_name(x) && x != ':').map_or(rest.len(), |x| start + x);
        let mut path = &rest[start..end];
        rest = &rest[end..];
        let mut base = module;
        match path.split_once("::") {
            Some(("crate", tail)) => (base, path) = ("", tail),
            Some(("super", _)) => {
                while let Some(tail) = path.strip_prefix("super::") {
                    (base, path) = (base.rsplit_once("::").map_or("", |x| x.0), tail);
                }
            }
            Some((child, _)) if modules.contains_key(&format!("{module}::{child}")) => {}
            _ => continue,
        }
        let group = rest.strip_prefix('{').and_then(|x| x.split_once('}')).map_or("", |x| x.0);
        assert!(!group.contains('{'), "{module}: nest no imports, for this test to see them");
        rest = &rest[group.len()..];
        for last in group.split(',').map(str::trim).filter(|x| group.is_empty() || !x.is_empty()) {
            paths.push(format!("{base}::{path}{last}").trim_start_matches(':').into());
        }
    }
    paths
}

/// The file that defines what a path names, through any re-exports.
fn home(path: &str, modules: &Modules) -> String {
    let mut ends = path.rmatch_indices("::").map(|(end, _)| &path[..end]);
    let module = if modules.contains_key(path) {
        path
    } else {
        ends.find(|x| modules.contains_key(*x)).unwrap()
    };
    let Some(name) = path[module.len()..].split("::").nth(1) else { return module.into() };
    let is_it = |other: &String| {
        other.starts_with(module) && other.ends_with(&format!("::{name}")) && other != path
    };
    paths_in(module, modules)
        .into_iter()
        .find(is_it)
        .map_or(module.into(), |other| home(&other, modules))
}

/// Between files. One that only re-exports imports nothing.
fn file_imports(modules: &Modules) -> Imports {
    let imports = modules.iter().map(|(module, code)| {
        let has_items =
            !defined(code, &["fn", "struct", "enum", "trait", "type", "const", "impl"]).is_empty();
        let homes =
            paths_in(module, modules).into_iter().filter(|_| has_items).map(|x| home(&x, modules));
        (module.clone(), homes.filter(|home| home != module).collect())
    });
    imports.collect()
}

/// Between the modules at one depth, each with all that is in it.
fn imports_at(depth: usize, files: &Imports) -> Imports {
    let cut = |path: &String| path.split("::").take(depth).collect::<Vec<_>>().join("::");
    let mut imports = Imports::new();
    for (file, imported) in files {
        imports
            .entry(cut(file))
            .or_default()
            .extend(imported.iter().map(cut).filter(|x| *x != cut(file)));
    }
    imports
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
fn no_module_at_any_depth_is_in_a_cycle() {
    let files = file_imports(&modules());
    assert!(
        files["schedule::scheduler"].contains("health::fleet_health"),
        "re-exports are followed"
    );
    let deepest = files.keys().map(|path| path.split("::").count()).max().unwrap();
    let mut cyclic = Vec::new();
    for imports in (1..=deepest).map(|depth| imports_at(depth, &files)) {
        cyclic.extend(imports.keys().filter(|x| reach(&imports, x).contains(*x)).cloned());
    }
    assert_eq!(cyclic, [""; 0]);
}

#[test]
fn only_the_command_line_imports_the_wiring_and_the_simulator_imports_nothing() {
    let imports = imports_at(1, &file_imports(&modules()));
    for (module, imported) in &imports {
        assert!(!imported.contains("cli") && (module == "cli" || !imported.contains("commands")));
    }
    assert_eq!(imports["sim"], BTreeSet::new());
}

#[test]
fn each_type_has_a_name_of_its_own_and_its_methods_in_two_files_at_most() {
    let modules = modules();
    let (mut definitions, mut methods) =
        (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for (module, code) in &modules {
        for name in defined(code, &["struct", "enum", "trait", "type"]) {
            definitions.entry(name).or_default().push(module);
        }
        for line in code.lines().filter(|line| line.starts_with("impl") && !line.contains(" for "))
        {
            let name =
                line.trim_end_matches(" {").rsplit(' ').next().unwrap().split('<').next().unwrap();
            methods.entry(name).or_default().insert(module);
        }
    }
    assert_eq!((definitions["Scheduler"].len(), methods["Scheduler"].len()), (1, 1));
    definitions.retain(|_, modules| modules.len() > 1);
    methods.retain(|_, modules| modules.len() > 2);
    assert!(definitions.is_empty() && methods.is_empty(), "{definitions:?} {methods:?}");
}

#[test]
fn the_core_has_no_io_clock_or_global_randomness() {
    let modules = modules();
    let is_core = |path: &String| CORE.contains(&path.split("::").next().unwrap());
    for (module, imported) in file_imports(&modules).iter().filter(|(module, _)| is_core(module)) {
        assert!(imported.iter().all(is_core), "{module}");
        for name in OUTSIDE_WORLD {
            assert!(!modules[module].contains(name), "{module} uses {name}");
        }
    }
}

#[test]
fn the_diagram_has_each_import_that_no_other_implies() {
    let imports = imports_at(1, &file_imports(&modules()));
    let mut expected = BTreeSet::new();
    for (module, imported) in &imports {
        let implied: BTreeSet<_> =
            imported.iter().flat_map(|other| reach(&imports, other)).collect();
        expected.extend(imported.difference(&implied).map(|other| format!("{module} --> {other}")));
    }
    let page = fs::read_to_string(project("docs/design/architecture.md")).unwrap();
    let arrows = page.lines().filter(|line| line.contains(" --> "));
    assert_eq!(arrows.map(|line| line.trim().to_owned()).collect::<BTreeSet<_>>(), expected);
}
