//! LoRA adapters, which come and go while the engines run.

use serde_json::json;

use crate::sim::Spec;
use crate::support::*;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

#[tokio::test]
async fn an_adapter_is_served_as_soon_as_the_engines_have_it() {
    let fleet = Fleet::of(2, READ, &["--pair-wait-secs=0"], |_| ()).await;
    fleet.prefills[1].set_adapters(&["new"]);
    fleet.decodes[1].set_adapters(&["new"]);
    fleet.assert_completes(json!({"model": "new"})).await;
    assert_eq!(fleet.decodes[1].generated(), 4);
}

#[tokio::test]
async fn a_prefill_judges_a_name_that_no_instance_lists() {
    for (read, minor, asked) in [(READ, 24, 1), (WRITE, 35, 1), (WRITE, 27, 0)] {
        let fleet = Fleet::of(1, read, &[], |spec| spec.minor = minor).await;
        assert_eq!(fleet.complete(&completion(json!({"model": "none"}))).await.status, 404);
        assert_eq!([fleet.prefills[0].legs().len(), fleet.decodes[0].legs().len()], [asked, 0]);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn an_old_decode_is_not_sent_an_adapter_that_it_has_just_lost() {
    let fleet = Fleet::of(1, READ, &[], |spec| spec.minor = 24).await;
    fleet.engines().for_each(|engine| engine.set_adapters(&["sql"]));
    fleet.assert_completes(json!({"model": "sql"})).await;
    fleet.decodes[0].set_adapters(&[]);
    fleet.complete(&completion(json!({"model": "sql"}))).await;
    assert_eq!(fleet.decodes[0].legs().len(), 1);
    fleet.assert_clean().await;
}

#[tokio::test]
async fn an_admin_loads_and_unloads_on_every_instance_of_one_model() {
    let of = |model: &str| {
        [prefill(READ), decode(READ)].map(|x| Spec { models: vec![model.into()], ..x })
    };
    let fleet = Fleet::start(&["--admin-key=root"], [of("a"), of("b")].concat()).await;
    let as_admin =
        async |path, body| Answer::to(fleet.request(path, &body).bearer_auth("root")).await;
    let calls = |path| {
        let count =
            |engine: &crate::sim::Engine| engine.legs().iter().filter(|x| x.path == path).count();
        let of_model = |model| {
            fleet.engines().filter(|x| x.spec().models == [model]).map(count).sum::<usize>()
        };
        [of_model("a"), of_model("b")]
    };
    let adapter = json!({"lora_name": "sql", "lora_path": "/adapters/sql"});
    assert_eq!(fleet.post(LOAD, &adapter).await.status, 401);
    assert!(as_admin(LOAD, adapter.clone()).await.message().contains("`model`"));
    assert_eq!(as_admin(LOAD, merged(adapter.clone(), json!({"model": "b"}))).await.status, 200);
    assert_eq!(calls(LOAD), [0, 2]);
    fleet.assert_completes(json!({"model": "sql"})).await;
    assert_eq!(as_admin(UNLOAD, adapter).await.status, 200);
    assert_eq!(calls(UNLOAD), [0, 2]);
    assert_eq!(fleet.complete(&completion(json!({"model": "sql"}))).await.status, 404);
}

#[tokio::test]
async fn an_unlisted_name_that_fails_to_load_is_tried_once() {
    let fleet = Fleet::pair(READ).await;
    fleet.prefills[0].inject(crate::sim::Fault::Status(500));
    assert_eq!(fleet.complete(&completion(json!({"model": "none"}))).await.status, 500);
    assert_eq!(fleet.prefills[0].legs().len(), 1);
}
