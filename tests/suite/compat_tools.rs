//! Kafka's command-line tools print the same output through weir as when connected directly.

use std::collections::BTreeSet;

use weir_tests::{Client, Cluster, Weir, generate_unique_name, wait_until};

#[test]
fn topics_tool_creates_describes_and_deletes_topic() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    let name = generate_unique_name("by-tool");
    let run_proxied =
        |args: &str| Cluster::run_tool("TopicCommand", weir.bootstrap(), &format!("--topic {name} {args}"));

    run_proxied("--create --replica-assignment 1:2,2:1001,1001:1");
    let description = assert_same_output(&weir, "TopicCommand", &format!("--describe --topic {name}"));
    assert!(description.contains("Leader: 1001"), "{description}");

    run_proxied("--delete");
    wait_until("the topic to be gone", || {
        !Cluster::run_tool("TopicCommand", cluster.bootstrap(), "--list").contains(&name)
    });
}

#[test]
fn configs_tool_alters_and_describes_topic() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    let entity = format!("--entity-type topics --entity-name {}", cluster.create_topic(&[2]).name);

    let alter = format!("{entity} --alter --add-config retention.ms=86400123");
    Cluster::run_tool("ConfigCommand", weir.bootstrap(), &alter);

    let description = assert_same_output(&weir, "ConfigCommand", &format!("{entity} --describe"));
    assert!(description.contains("retention.ms=86400123"), "{description}");
}

#[test]
fn consumer_groups_tool_resets_and_describes_offsets() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    let (topic, group) = (cluster.create_topic(&[1001]), generate_unique_name("group"));
    Client::Librdkafka.build_produce_job(cluster.bootstrap(), &topic, "writer").max_records(50).run_client();
    let member = Client::Librdkafka.build_consume_job(weir.bootstrap(), &topic, "member");
    member.group(&group).max_records(50).run_client();
    let tool = "consumer.group.ConsumerGroupCommand";

    let reset = format!("--group {group} --reset-offsets --all-topics --shift-by -13 --execute");
    Cluster::run_tool(tool, weir.bootstrap(), &reset);

    let description = assert_same_output(&weir, tool, &format!("--group {group} --describe"));
    let row = format!("{group} {} 0 37 50 13", topic.name);
    assert!(normalize_whitespace(&description).contains(&row), "{description}");
}

#[test]
fn cluster_tool_lists_proxy_addresses() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");

    assert!(assert_same_output(&weir, "ClusterTool", "cluster-id").contains("Cluster ID: "));

    let [direct, proxied] = run_direct_and_proxied(&weir, "ClusterTool", "list-endpoints");
    assert_eq!(collect_line_set(&proxied), collect_line_set(&replace_broker_ports(&weir, &direct)));
}

#[test]
fn metadata_quorum_tool_omits_controller_address() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");

    let [direct, proxied] = run_direct_and_proxied(&weir, "MetadataQuorumCommand", "describe --status");

    // The other lines are offsets and lags, which change between the two runs.
    let extract_identity = |status: &str| -> Vec<_> {
        let is_stable = |line: &&str| line.starts_with("ClusterId") || line.starts_with("Leader");
        status.lines().filter(is_stable).map(normalize_whitespace).collect()
    };
    assert_eq!(extract_identity(&direct).len(), 3, "{direct}");
    assert_eq!(extract_identity(&proxied), extract_identity(&direct));
    let controller = cluster.controller_address().to_string();
    assert!(direct.contains(&controller), "{direct}");
    assert!(!proxied.contains(&controller), "{proxied}");
}

#[test]
fn api_versions_tool_lists_all_brokers_and_versions() {
    let weir = Weir::start(Cluster::shared(), "");

    let [direct, proxied] = run_direct_and_proxied(&weir, "BrokerApiVersionsCommand", "");

    assert!(direct.contains("ShareFetch(78)"), "{direct}");
    // Later versions of Fetch add only broker addresses and fields for replicas.
    let direct = direct.replace("Fetch(1): 4 to 18 [usable: 18]", "Fetch(1): 4 to 15 [usable: 15]");
    let (direct, proxied) = (collect_line_set(&replace_broker_ports(&weir, &direct)), collect_line_set(&proxied));
    let differences: Vec<_> = direct.symmetric_difference(&proxied).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

/// Returns the output of `tool` connected directly, then its output through the proxy.
fn run_direct_and_proxied(weir: &Weir, tool: &str, args: &str) -> [String; 2] {
    [Cluster::shared().bootstrap(), weir.bootstrap()].map(|address| Cluster::run_tool(tool, address, args))
}

#[track_caller]
fn assert_same_output(weir: &Weir, tool: &str, args: &str) -> String {
    let [direct, proxied] = run_direct_and_proxied(weir, tool, args);
    assert_eq!(proxied, direct);
    proxied
}

fn replace_broker_ports(weir: &Weir, direct: &str) -> String {
    Cluster::SHARED_IDS.into_iter().fold(direct.to_owned(), |text, id| {
        let broker_port = Cluster::shared().address(id).port().to_string();
        assert!(text.contains(&broker_port), "broker {id} is not in {direct}");
        text.replace(&broker_port, &weir.broker_address(id).port().to_string())
    })
}

/// Returns a set, because the tools list brokers in unspecified order.
fn collect_line_set(text: &str) -> BTreeSet<String> {
    text.lines().map(normalize_whitespace).collect()
}

fn normalize_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
