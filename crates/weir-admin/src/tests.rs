use serde_json::Value;
use utoipa::OpenApi;

use crate::routes::ApiDocument;

/// The released schema names, each with its sorted fields.
const RELEASED_SCHEMAS: &str = "\
Changes: by changes dry_run for_seconds
Client: client_id ip topic user
Entry: at by expires_at in_force local quota schedule shadow source
Explained: rules tenancy
Explanation: losers shared_by winner
Flow: broker_seconds byte_rate client_id direction refusal_rate request_rate shadow_throttled shadow_throttled_by \
tenant throttled throttled_by topic user
LimitStatus: allowed budgets clients history key rate rule shadow total_rate value
Listing: quotas upstream
Quota: client_id ip key scope topic user value window_seconds
Report_Entry: from has_unnamed is_rounded known_since rows unreadable_pages until
Report_Suggestion: from has_unnamed is_rounded known_since rows unreadable_pages until
Report_Usage: from has_unnamed is_rounded known_since rows unreadable_pages until
Status: clients connections fetch_rate limits more_clients produce_rate proxies topics verdicts
Suggestion: peak quota slots slots_over
Usage: fetch_bytes name produce_bytes requests throttled_seconds
Verdict: is_slowing_clients part text";

/// The released operations: path, method, operation id, tags and query parameters.
const RELEASED_OPERATIONS: &str = "\
/v1/explain get explain [] (user client_id ip topic)
/v1/forgive post forgive [] ()
/v1/history get history [] (limit)
/v1/quotas get list [] ()
/v1/quotas post change [] ()
/v1/status get status [observing] (search limit)
/v1/suggestions get suggestions [observing] (since until by uncovered percentile headroom)
/v1/unused get unused [observing] (since until by uncovered percentile headroom)
/v1/usage get usage [observing] (since until by uncovered percentile headroom)";

/// Joins the strings at the JSON `pointer` in each element of `array`.
fn join_strings(array: &Value, pointer: &str) -> String {
    let elements = array.as_array().into_iter().flatten();
    Vec::from_iter(elements.map(|element| element.pointer(pointer).unwrap().as_str().unwrap())).join(" ")
}

#[test]
fn openapi_schemas_keep_released_names() {
    let document = serde_json::to_value(ApiDocument::openapi()).unwrap();
    for (name, fields) in RELEASED_SCHEMAS.lines().map(|line| line.split_once(": ").unwrap()) {
        let properties = &document["components"]["schemas"][name]["properties"];
        for field in fields.split(' ') {
            assert!(properties.get(field).is_some(), "schema {name} lacks the released field {field}");
        }
    }
}

#[test]
fn openapi_operations_keep_released_names() {
    let document = serde_json::to_value(ApiDocument::openapi()).unwrap();
    for line in RELEASED_OPERATIONS.lines() {
        let (signature, parameters) = line.trim_end_matches(')').split_once(" (").unwrap();
        let [path, method] = [0, 1].map(|index| signature.split(' ').nth(index).unwrap());
        let operation = &document["paths"][path][method];
        let (id, tags) = (operation["operationId"].as_str().unwrap(), join_strings(&operation["tags"], ""));
        assert_eq!(format!("{path} {method} {id} [{tags}]"), signature);
        // Generated clients pass parameters by position, so new ones follow the released ones.
        let names = join_strings(&operation["parameters"], "/name");
        assert!(names.starts_with(parameters), "{signature} has the parameters ({names}), not ({parameters})");
    }
}
