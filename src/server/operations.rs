//! The handlers of the [`Operation`]s in the hub's table. They run on the control thread, between
//! the directory's turns.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use super::federation::{Federation, retire};
use super::hold_store::HoldStore;
use super::observer::Observer;
use super::{holds, r2r, stored};
use crate::engine::mailboxes::{Mailboxes, Task};
use crate::hub::operations::{Operation, Permission};
use crate::hub::{HubCall, Input, Outcome};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

pub struct Operations {
    pub mailboxes: Arc<Mailboxes>,
    pub observer: Observer,
    pub holds: Arc<HoldStore>,
    /// `None` for a hub on its own.
    pub federation: Option<Arc<Federation>>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    public_key: crate::identity::PublicKey,
}

impl Operations {
    pub async fn serve(self, mut tasks: UnboundedReceiver<Task>) {
        let operations = Arc::new(self);
        while let Some(task) = tasks.recv().await {
            crate::engine::thread::spawn_task(operations.clone().run(task));
        }
    }

    async fn run(self: Arc<Self>, task: Task) {
        let call = match task {
            Task::Call(call) => Arc::new(call),
            Task::FindUnits(token, function) => {
                return r2r::find_units(&self.mailboxes, token, function).await;
            }
        };
        // Dropping a call of R2R stops its resends, and the directory reports the timeout.
        let is_r2r = Operation::named(&call.operation) == Some(Operation::R2r);
        let outcome = tokio::select! {
            outcome = self.handle(&call) => outcome,
            () = tokio::time::sleep(call.deadline.since(Time::now())), if is_r2r => return,
        };
        self.mailboxes.tell_control(Input::Answer(call.id, outcome));
    }

    async fn handle(&self, call: &Arc<HubCall>) -> Outcome {
        let name = &*call.operation;
        let Some(operation) = Operation::named(name) else {
            let message = format!("no one serves {name}");
            return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
        };
        if operation.permission() == Permission::Hubs && !call.is_from_hub {
            return Err(Refusal::new(RefusalCode::Forbidden, format!("only hubs call {name}")));
        }
        let Operations { mailboxes, observer, holds, federation } = self;
        let federation = federation.as_deref();
        let alone = "this hub is in no federation, since it runs without --nats";
        let joined = || federation.ok_or_else(|| Refusal::new(RefusalCode::Invalid, alone));
        match operation {
            Operation::Stats => Ok(json!(observer.stats().await)),
            Operation::Clients
            | Operation::Flows
            | Operation::Events
            | Operation::StoredFlows
            | Operation::StoredSubscriptions
            | Operation::Catalog
            | Operation::ShareCatalog => observer.list(operation, call.clone()).await,
            Operation::Holds | Operation::Hold | Operation::Release => {
                holds::operate(holds, federation, operation, call).await
            }
            Operation::Rekey => {
                let (NewKey { public_key }, old) = (read(call)?, call.key);
                let old = old.ok_or_else(|| {
                    Refusal::new(RefusalCode::Forbidden, "a hub has no key to replace")
                })?;
                holds.disk().run(move |it| it.announce_successor(&old, &public_key)).await?;
                Ok(json!({}))
            }
            Operation::DeleteStored => stored::delete(mailboxes, call, read(call)?).await,
            Operation::Unsubscribe => stored::unsubscribe(mailboxes, call, read(call)?).await,
            Operation::Unlatch => stored::unlatch(mailboxes, call, read(call)?).await,
            Operation::ShareUnlatch => {
                Ok(json!(stored::unlatch_here(mailboxes, read(call)?).await?))
            }
            Operation::Retire => retire::operate(mailboxes, &joined()?.status, call).await,
            Operation::R2r => {
                r2r::call(mailboxes, federation.map(|it| it.status.node_id), call).await
            }
            Operation::ShareHolds => {
                holds.merge(read(call)?).await?;
                Ok(json!(mailboxes.ask_control(Input::HeldRobots).await?))
            }
            Operation::ShareRetirement => {
                let (node, step) = read(call)?;
                Ok(json!(retire::take_step(mailboxes, node, step).await?))
            }
            Operation::CompareRecords => joined()?.compare(&call.params).await,
            Operation::FetchRecords => joined()?.fetch(read(call)?).await,
        }
    }
}

fn read<'a, T: serde::Deserialize<'a>>(call: &'a HubCall) -> Result<T, Refusal> {
    T::deserialize(&call.params).map_err(|error| Refusal::new(RefusalCode::Invalid, error))
}
