//! What a member of a crew does: it joins a group on its own GPU, and then makes one call for each order.

use std::time::Duration;

use serde_json::{Value, json};

use super::crew::Orders;
use super::nccl;
use crate::cli::Outcome;
use crate::cli::bench::{Case, Collectives, Settings};
use crate::cli::pair::TIMEOUT;
use crate::cli::toolbox::Toolbox;
use crate::{Group, Wait};

/// How long one wait on a GPU may last.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const NCCL_VERSION: &str = "NCCL's version";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Library {
    Warpring,
    Nccl,
}

/// The answer is a string.
pub(super) fn order_nccl_version() -> Value {
    json!(NCCL_VERSION)
}

/// `gpus` has each rank's, or is empty for host memory. On GPUs warpring answers with its `wait`, the `reason`
/// and its `tuning`.
pub(super) fn order_join(library: Library, name: &str, size: usize, gpus: &[usize]) -> Value {
    json!({ "nccl": library == Library::Nccl, "name": name, "size": size, "gpus": gpus })
}

/// The answer is in microseconds.
pub(super) fn order_call(case: Case, bytes: usize) -> Value {
    json!({ "case": case.name(), "bytes": bytes })
}

fn number(value: &Value) -> Option<usize> {
    value.as_u64().map(|number| number as usize)
}

pub(super) fn serve(rank: usize) -> Outcome {
    let orders = Orders::open()?;
    match orders.next() {
        Some(order) if order == NCCL_VERSION => orders.answer(nccl::load().map(|nccl| nccl.version().into())),
        Some(order) => take_part(&orders, &order, rank).unwrap_or_else(|error| orders.answer(Err(error))),
        None => {}
    }
    // An earlier end would pass for a crash.
    while orders.next().is_some() {}
    Ok(())
}

/// Only a failure to join is returned. A call's is answered while the group still stands, so that it is heard before
/// the failures that it causes in the other ranks.
fn take_part(orders: &Orders, join: &Value, rank: usize) -> Outcome {
    let (name, size) = join["name"].as_str().zip(number(&join["size"])).ok_or("the order is not to join")?;
    let tools = number(&join["gpus"][rank]).map(Toolbox::new).transpose()?;
    let mut host = Group::join(name, rank, size, TIMEOUT)?;
    let (mut collectives, path) = match &tools {
        None => (Collectives::new(host, None, Settings::default())?, Value::Null),
        Some(tools) if join["nccl"] == true => {
            (Collectives::through(nccl::join(&mut host, tools)?, host, tools), Value::Null)
        }
        Some(tools) => {
            let mut group = host.for_streams(&tools.gpu, TIMEOUT)?;
            group.set_timeout(CALL_TIMEOUT);
            let (wait, reason) = group.wait_mode();
            let tuning =
                Vec::from_iter(group.0.tuning().iter().flat_map(|(timings, _)| timings).map(ToString::to_string));
            let path =
                json!({ "wait": if wait == Wait::Park { "park" } else { "spin" }, "reason": reason, "tuning": tuning });
            (Collectives::through(group, host, tools), path)
        }
    };
    orders.answer(Ok(path));
    while let Some(order) = orders.next() {
        let case = Case::group_calls().find(|case| order["case"] == case.name());
        let (case, bytes) = case.zip(number(&order["bytes"])).ok_or("the order is not a call")?;
        orders.answer(collectives.measure_briefly(case, bytes).map(Value::from));
    }
    Ok(())
}
