//! Links in the manual, and references to its pages from code and deployment files.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use walkdir::WalkDir;
use weir_tests::toolchain;

/// Returns the project's files whose extension is one of `extensions`, without build output and hidden directories.
pub fn list_project_files(extensions: &[&str]) -> Vec<PathBuf> {
    let is_source = |name: &str| !name.starts_with('.') && !["target", "node_modules"].contains(&name);
    WalkDir::new(toolchain::get_source_path(".."))
        .into_iter()
        .filter_entry(|entry| entry.depth() == 0 || is_source(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.unwrap().into_path())
        .filter(|path| path.extension().is_some_and(|extension| extensions.iter().any(|listed| extension == *listed)))
        .collect()
}

/// Returns the anchors that GitHub generates for the headings of `page`.
fn list_anchors(page: &str) -> Vec<String> {
    let (mut anchors, mut text) = (Vec::new(), String::new());
    for event in Parser::new_ext(page, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(fragment) | Event::Code(fragment) => text.push_str(&fragment),
            Event::End(TagEnd::Heading(_)) => anchors.push(
                text.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""),
            ),
            _ => {}
        }
    }
    anchors
}

/// Returns whether `link`, a relative path with an optional anchor, resolves from the file `source`.
fn is_resolvable(source: &Path, link: &str) -> bool {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { source.to_owned() } else { source.with_file_name(path) };
    if anchor.is_empty() {
        return target.exists();
    }
    fs::read_to_string(target).is_ok_and(|page| list_anchors(&page).iter().any(|heading| heading == anchor))
}

#[test]
fn markdown_links_resolve() {
    let mut links = Vec::new();
    for page in list_project_files(&["md"]) {
        for event in Parser::new_ext(&fs::read_to_string(&page).unwrap(), Options::ENABLE_TABLES) {
            if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
                && !dest_url.contains("://")
            {
                links.push((page.clone(), dest_url.into_string()));
            }
        }
    }
    assert!(links.len() > 100, "found only {} links", links.len());
    links.retain(|(page, link)| !is_resolvable(page, link));
    assert!(links.is_empty(), "broken links: {links:#?}");
}

#[test]
fn page_references_in_code_and_manifests_resolve() {
    let readme = toolchain::get_source_path("../README.md");
    let mut references = Vec::new();
    for file in list_project_files(&["rs", "js", "json", "toml", "yaml", "yml", "service", "txt"]) {
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        for word in text.split(|c: char| !c.is_alphanumeric() && !"/.#-_".contains(c)) {
            if word.starts_with("docs/") && word.contains(".md") {
                references.push((file.clone(), word.trim_end_matches('.').to_owned()));
            }
        }
    }
    assert!(references.len() > 20, "found only {} references", references.len());
    references.retain(|(_, reference)| !is_resolvable(&readme, reference));
    assert!(references.is_empty(), "broken references: {references:#?}");
}
