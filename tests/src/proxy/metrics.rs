//! One scrape of `/metrics`.

use std::collections::BTreeMap;

#[derive(Debug)]
pub struct Metrics {
    pub text: String,
    samples: Vec<Sample>,
}

#[derive(Debug)]
struct Sample {
    name: String,
    labels: BTreeMap<String, String>,
    value: f64,
}

impl Metrics {
    /// Panics on a line that is not in Prometheus's text format.
    pub fn parse(text: String) -> Self {
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let samples = lines.map(|line| Sample::parse(line).unwrap_or_else(|| panic!("not a sample: {line}"))).collect();
        Self { text, samples }
    }

    /// Sums the series called `name` that have all of `labels`. Returns 0 if there are none.
    pub fn sum_samples(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.filter_samples(name, labels).fold(0.0, |total, sample| total + sample.value)
    }

    /// Returns the values of `label` in the nonzero series called `name` that have all of `labels`.
    pub fn label_values(&self, name: &str, label: &str, labels: &[(&str, &str)]) -> Vec<String> {
        // Series that alerts use are initialized to zero at start-up.
        let nonzero = self.filter_samples(name, labels).filter(|sample| sample.value > 0.0);
        nonzero.map(|sample| sample.labels[label].clone()).collect()
    }

    fn filter_samples(&self, name: &str, labels: &[(&str, &str)]) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(move |sample| {
            let has_label = |&(key, value): &(&str, &str)| sample.labels.get(key).is_some_and(|actual| actual == value);
            sample.name == name && labels.iter().all(has_label)
        })
    }

    /// Counts the series called `name`.
    pub fn count_series(&self, name: &str) -> usize {
        self.samples.iter().filter(|sample| sample.name == name).count()
    }

    /// Returns `weir_bytes_total` for `client_id` and `direction`, which is `produce` or `fetch`.
    pub fn sum_bytes(&self, direction: &str, client_id: &str) -> u64 {
        self.sum_samples("weir_bytes_total", &[("direction", direction), ("client_id", client_id)]) as u64
    }
}

impl Sample {
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = BTreeMap::new();
        while rest != "}" {
            let (key, quoted) = rest.split_once("=\"")?;
            let (value, after) = split_quoted_value(quoted)?;
            labels.insert(key.to_owned(), value);
            rest = after.trim_start_matches(',');
        }
        Some(Self { name: name.to_owned(), labels, value: value.parse().ok()? })
    }
}

/// Returns the unescaped text before the closing quote, and the text after it.
fn split_quoted_value(quoted: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut chars = quoted.chars();
    loop {
        value.push(match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => '\n',
                escaped => escaped,
            },
            plain => plain,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sum_matches_unescaped_label_values() {
        let text = "# HELP m\nm{a=\"x \\\"},\\n\",b=\"1\"} 2\nm{a=\"y\",b=\"1\"} 3\nn 7\n";
        let metrics = Metrics::parse(text.to_owned());
        assert_eq!(metrics.sum_samples("m", &[("b", "1")]), 5.0);
        assert_eq!(metrics.sum_samples("m", &[("a", "x \"},\n")]), 2.0);
        assert_eq!(metrics.sum_samples("n", &[]), 7.0);
    }
}
