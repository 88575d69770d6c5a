//! The ECS task definition.

use std::fs::File;

use serde_json::Value;
use weir_tests::{Client, Listener, Msk, Role, Sts, Weir, toolchain, wait_until};

use super::read_project_file;
use crate::get_charged_users;
use crate::msk_signing::configure_pod_identity;

const TASK_DEFINITION: &str = "deploy/ecs/task-definition.json";

#[test]
fn task_definition_matches_api_model() {
    let definition = File::open(toolchain::get_source_path("..").join(TASK_DEFINITION)).unwrap();
    let mut python = toolchain::build_python_command("python");
    Weir::capture_output(python.arg(toolchain::get_source_path("python/ecs_task.py")).stdin(definition)).unwrap();
}

#[test]
fn sidecar_signs_with_task_role_and_charges_quota() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("task"));
    let text = read_project_file(TASK_DEFINITION).replace("111122223333", Sts::ACCOUNT);
    let definition: Value = serde_json::from_str(&text.replace("Orders-Write", &role.name)).unwrap();
    assert_eq!(definition["taskRoleArn"], role.arn());
    let container = &definition["containerDefinitions"][0];
    let get_strings = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap();
    let variables = container["environment"].as_array().unwrap().iter();
    let variables = variables.map(|item| ["name", "value"].map(|key| item[key].as_str().unwrap().to_owned()).into());

    let builder = Weir::builder(&[msk.bootstrap(Listener::StrictIam)]).args(&get_strings(&container["command"]));
    let builder = builder.envs(variables).envs(msk.sts().env());
    let builder = builder.env("SSL_CERT_FILE", msk.authority().ca_file().to_str().unwrap());
    // ECS and EKS Pod Identity use the same protocol for container credentials.
    let weir = configure_pod_identity(builder, &role).start();

    let health_check = get_strings(&container["healthCheck"]["command"]);
    assert!(read_project_file("deploy/Dockerfile").contains(&format!("ENTRYPOINT [{:?}]", health_check[1])));
    weir.run_cli(&health_check[2..].iter().map(String::as_str).collect::<Vec<_>>()).unwrap();

    let topic = msk.cluster().create_topic(&[1]);
    let produced =
        Client::Librdkafka.build_produce_job(weir.bootstrap(), &topic, "orders").max_records(10).run_client();
    assert_eq!(produced.acked.len(), 10, "{produced:?}");
    let user = get_charged_users(&weir, "orders").remove(0);
    assert!(user.starts_with(&role.session_arn("")), "{user}");
    assert!(weir.run_cli(&["explain", "--user", &user]).unwrap().contains("5 MiB/s"));
    let get_used_bytes =
        || weir.scrape_metrics().sum_samples("weir_limit_used_total", &[("key", "producer_byte_rate")]);
    wait_until("the quota to be charged", || get_used_bytes() > 0.0);
}
