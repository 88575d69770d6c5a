//! Tests that the top-level modules of weir-proxy and weir-wire do not import each other in a cycle.
//!
//! The check reads `crate::` and `super::` paths as text, and resolves the re-exports of `lib.rs`. Test code is exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

/// The modules that each top-level module imports.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

#[test]
fn proxy_and_wire_have_no_import_cycles() {
    for name in ["weir-proxy", "weir-wire"] {
        check_import_cycles(&weir_tests::toolchain::get_source_path(&format!("../crates/{name}/src"))).unwrap();
    }
}

fn check_import_cycles(source_directory: &Path) -> Result<()> {
    let mut graph = ImportGraph::new();
    collect_imports(source_directory, &[], &mut graph)?;
    resolve_reexports(&mut graph, &strip_comments_and_tests(&fs::read_to_string(source_directory.join("lib.rs"))?));
    let cycles = find_cycles(graph);
    ensure!(cycles.is_empty(), "import cycle among the modules of {}: {cycles:?}", source_directory.display());
    Ok(())
}

/// Adds the imports of the files in `directory`, which holds the submodules of the module path `parents`.
fn collect_imports(directory: &Path, parents: &[&str], graph: &mut ImportGraph) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let module_path = match &*stem {
            "lib" | "tests" => continue,
            "mod" => parents.to_vec(),
            name => [parents, &[name]].concat(),
        };
        if path.is_dir() {
            collect_imports(&path, &module_path, graph)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let code = strip_comments_and_tests(&fs::read_to_string(&path)?);
            let names = parse_root_names(&code.replace(&"super::".repeat(module_path.len()), "crate::"));
            graph.entry(module_path[0].to_owned()).or_default().extend(names);
        }
    }
    Ok(())
}

fn strip_comments_and_tests(source: &str) -> String {
    let code = source.split_once("#[cfg(test)]\nmod tests {").map_or(source, |(code, _)| code);
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Returns `a` for `crate::a::b`, and `a` and `c` for `crate::{a::{b}, c}`.
fn parse_root_names(code: &str) -> Vec<String> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.extend(parse_identifier(path));
        let mut depth = 0;
        for (index, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => names.extend(parse_identifier(&path[index + 1..])),
                _ => {}
            }
        }
    }
    names
}

fn parse_identifier(text: &str) -> Option<String> {
    text.trim_start().split(is_separator).next().filter(|name| !name.is_empty()).map(String::from)
}

fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && character != '_'
}

/// Replaces each name that `root_code` imports with the module that defines it, and removes self-imports.
fn resolve_reexports(graph: &mut ImportGraph, root_code: &str) {
    let mut defining_modules = BTreeMap::new();
    for statement in root_code.split("use ").skip(1).filter_map(|text| text.split(';').next()) {
        let mut names = statement.trim_start_matches("crate::").split(is_separator);
        let module = names.next().unwrap_or_default();
        defining_modules.extend(names.filter(|name| !graph.contains_key(*name)).map(|name| (name, module)));
    }
    for (module, imports) in graph {
        let resolved = imports.iter().map(|name| defining_modules.get(name.as_str()).copied().unwrap_or(name));
        *imports = resolved.filter(|name| name != module).map(String::from).collect();
    }
}

/// Removes the modules that import nothing or that nothing imports, until only those on or between cycles remain.
fn find_cycles(mut graph: ImportGraph) -> ImportGraph {
    loop {
        let previous = graph.clone();
        graph.retain(|module, imports| {
            imports.retain(|name| previous.contains_key(name));
            !imports.is_empty() && previous.values().any(|imports| imports.contains(module))
        });
        if graph == previous {
            return graph;
        }
    }
}

fn check_crate(last_module: &str) -> Result<()> {
    let directory = weir_tests::create_temp_dir();
    fs::create_dir(directory.path().join("b"))?;
    for (path, source) in [
        ("lib.rs", "mod a;\nmod b;\nmod c;\npub use a::{Item, Other};"),
        ("a.rs", "use crate::{Other, b::{self, c}};"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", "use super::a;\nuse super::super::c::Type;"),
        ("c.rs", last_module),
    ] {
        fs::write(directory.path().join(path), source)?;
    }
    check_import_cycles(directory.path())
}

#[test]
fn direct_and_reexported_cycles_are_reported() {
    for source in ["fn f() { crate::a::f() }", "use super::b;", "use crate::{\n    Unknown,\n    Item,\n};"] {
        assert!(check_crate(source).unwrap_err().to_string().contains("import cycle"), "{source}");
    }
}

#[test]
fn comments_and_test_modules_are_exempt() {
    check_crate("/// See [`crate::a`].\n#[cfg(test)]\nmod tests {\n    use crate::a;\n}").unwrap();
}
