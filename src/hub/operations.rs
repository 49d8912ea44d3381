//! The Operations that the hub serves itself.

/// Who may call an Operation, unless an access rule says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// It concerns only its caller, or tells only what the caller may read.
    Clients,
    /// It changes nothing, so observers may call it as well as operators.
    Readers,
    Operators,
    /// No rule opens it to a client.
    Hubs,
}

macro_rules! operations {
    ($($name:literal $permission:ident $handler:ident,)*) => {
        /// The server has one handler for each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operation {
            $($handler,)*
        }

        const TABLE: &[(&str, Permission, Operation)] =
            &[$(($name, Permission::$permission, Operation::$handler),)*];
    };
}

// A name that ends in `/` stands for all those under it.
operations! {
    "/hub/stats"           Readers    Stats,
    "/hub/clients"         Readers    Clients,
    "/hub/flows"           Readers    Flows,
    "/hub/catalog"         Clients    Catalog,
    "/hub/holds"           Readers    Holds,
    "/hub/events"          Readers    Events,
    "/hub/hold"            Operators  Hold,
    "/hub/release"         Operators  Release,
    "/hub/rekey"           Clients    Rekey,
    "/hub/retire"          Operators  Retire,
    "/hub/stored/flows"         Readers    StoredFlows,
    "/hub/stored/subscriptions" Readers    StoredSubscriptions,
    "/hub/stored/delete"        Operators  DeleteStored,
    "/hub/stored/unsubscribe"   Operators  Unsubscribe,
    "/hub/unlatch"         Operators  Unlatch,
    "/r2r/"                Operators  R2r,
    "/hub/catalog/share"   Hubs       ShareCatalog,
    "/hub/holds/share"     Hubs       ShareHolds,
    "/hub/unlatch/share"   Hubs       ShareUnlatch,
    "/hub/retire/share"    Hubs       ShareRetirement,
    "/hub/records/compare" Hubs       CompareRecords,
    "/hub/records/fetch"   Hubs       FetchRecords,
}

impl Operation {
    pub fn named(name: &str) -> Option<Operation> {
        let fits = |own: &str| if own.ends_with('/') { name.starts_with(own) } else { name == own };
        TABLE.iter().find(|row| fits(row.0)).map(|row| row.2)
    }

    pub const fn name(self) -> &'static str {
        TABLE[self as usize].0
    }

    /// Whether its handler cuts all that it does and tells to the caller's scope. A client with a
    /// scope may call no other.
    pub fn keeps_to_scope(self) -> bool {
        use Operation::*;
        matches!(self, StoredFlows | StoredSubscriptions | DeleteStored | Unsubscribe | Unlatch)
            || matches!(
                self,
                Clients | Flows | Catalog | Events | Holds | Hold | Release | Rekey | R2r
            )
    }

    /// Whether it only reads, so that a call of it is no event.
    pub fn is_listing(self) -> bool {
        self.permission() == Permission::Readers || self == Operation::Catalog
    }

    pub fn permission(self) -> Permission {
        TABLE[self as usize].1
    }
}
