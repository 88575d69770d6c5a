//! `cargo xtask schema`: writes the JSON schemas of the config file and of the Helm values, which embed it, and copies
//! the alert rules into the chart, which cannot read a file outside its directory.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use weir_tests::get_weir_binary;

use crate::command::get_project_path;

pub fn write_schemas() -> Result<()> {
    generate_files(get_weir_binary())?
        .into_iter()
        .try_for_each(|(path, text)| Ok(fs::write(get_project_path(path), text)?))
}

pub fn check_schemas(binary: &Path) -> Result<()> {
    for (path, text) in generate_files(binary)? {
        ensure!(fs::read_to_string(get_project_path(path))? == text, "{path} is out of date; run `cargo xtask schema`");
    }
    Ok(())
}

fn generate_files(binary: &Path) -> Result<[(&'static str, String); 3]> {
    let config: Value = serde_json::from_slice(&Command::new(binary).arg("schema").output()?.stdout)?;
    let values = serde_saphyr::from_str(&fs::read_to_string(get_project_path("deploy/helm/weir/values.yaml"))?)?;
    let alerts = fs::read_to_string(get_project_path("deploy/alerts/weir.yml"))?;
    Ok([
        ("deploy/weir.schema.json", format!("{config:#}\n")),
        ("deploy/helm/weir/values.schema.json", format!("{}\n", build_chart_schema(&values, &config)?)),
        (
            "deploy/helm/weir/files/alerts.yml",
            format!("# Generated from deploy/alerts/weir.yml by `cargo xtask schema`.\n{alerts}"),
        ),
    ])
}

/// Infers the schema from the chart's default `values`, and replaces the parts that a default cannot express.
fn build_chart_schema(values: &Value, config: &Value) -> Result<Value> {
    let count_or_percentage = json!({ "type": ["integer", "string", "null"], "minimum": 0, "pattern": "^[0-9]+%?$" });
    let string_list = json!({ "type": ["array", "null"], "items": { "type": "string" } });
    let quantities = json!({ "type": ["object", "null"], "additionalProperties": { "type": ["string", "number"] } });
    let resources = build_object_schema(json!({ "requests": quantities, "limits": quantities, "claims": {} }));
    let settings = &config["properties"];
    let mut quota_file = build_object_schema(json!({ "quota": settings["quota"], "tenant": settings["tenant"] }));
    quota_file["type"] = json!(["object", "string", "null"]);
    let quota_files = json!({
        "type": ["object", "null"],
        "patternProperties": {
            r"^[\w.-]+\.toml$": { "type": ["string", "null"] },
            r"^[\w.-]+\.ya?ml$": quota_file,
        },
        "additionalProperties": false,
    });

    let mut schema = infer_schema(values);
    for (path, replacement) in [
        ("config", config.clone()),
        ("quotaFiles", quota_files),
        ("kind", json!({ "enum": ["DaemonSet", "Deployment"] })),
        // A relabeling expands $ in its replacement, and the dashboard puts the name between quotes.
        ("cluster", json!({ "type": ["string", "null"], "pattern": r"^[\w.:/-]*$" })),
        ("clusterLabel", json!({ "enum": ["cluster", "kafka_cluster"] })),
        ("image.pullPolicy", json!({ "enum": ["Always", "IfNotPresent", "Never"] })),
        ("service.type", json!({ "enum": ["ClusterIP", "LoadBalancer"] })),
        ("service.externalTrafficPolicy", json!({ "enum": ["Local", "Cluster"] })),
        ("service.sessionAffinity", json!({ "enum": ["ClientIP", "None", null] })),
        ("secrets", string_list.clone()),
        ("prometheusRule.disabledAlerts", string_list),
        ("resources", resources.clone()),
        ("valkey.resources", resources),
        ("replicaCount", json!({ "type": ["integer", "null"], "minimum": 0 })),
        ("podDisruptionBudget.enabled", json!({ "type": ["boolean", "null"] })),
        ("podDisruptionBudget.minAvailable", count_or_percentage.clone()),
        ("podDisruptionBudget.maxUnavailable", count_or_percentage.clone()),
        ("maxSurge", count_or_percentage),
        ("routingDelaySeconds", json!({ "type": ["integer", "string", "null"], "minimum": 0, "pattern": "^[0-9]+$" })),
    ] {
        let pointer = format!("/properties/{}", path.replace('.', "/properties/"));
        *schema.pointer_mut(&pointer).with_context(|| format!("{path} is not in values.yaml"))? = replacement;
    }
    schema["$schema"] = config["$schema"].clone();
    // Helm adds this key to the values of a subchart.
    schema["properties"]["global"] = json!({});
    Ok(schema)
}

/// A map with default keys accepts no other key. An empty map or a list is passed to Kubernetes, which validates it.
fn infer_schema(default: &Value) -> Value {
    match default {
        Value::Object(map) if map.is_empty() => json!({ "type": ["object", "null"] }),
        Value::Object(map) => {
            let properties: Map<_, _> = map.iter().map(|(key, value)| (key.clone(), infer_schema(value))).collect();
            build_object_schema(properties.into())
        }
        Value::Array(_) => json!({ "type": ["array", "null"] }),
        Value::String(_) => json!({ "type": ["string", "null"] }),
        Value::Number(_) => json!({ "type": "number" }),
        Value::Bool(_) => json!({ "type": "boolean" }),
        Value::Null => json!({}),
    }
}

fn build_object_schema(properties: Value) -> Value {
    json!({ "type": ["object", "null"], "properties": properties, "additionalProperties": false })
}
