//! Keeps from a caller of the node's Operations what an access rule keeps from it as a flow.

use serde_json::{Value, json};

use super::control::{DEFAULT_LISTED_ALARMS, MAX_LISTED_ALARMS};
use crate::r2r::Id;

/// One call's view. `hides` says whether a rule denies the caller a flow.
pub struct Visibility<F> {
    /// The flow under `/r2r/<id>/` that shows what the Operation does.
    leaf: &'static str,
    hides: F,
    /// How many alarms the caller asked for.
    limit: usize,
}

impl<F: Fn(&str) -> bool> Visibility<F> {
    /// `None` for an Operation that shows nothing of a unit.
    pub fn new(operation: &str, hides: F) -> Option<Visibility<F>> {
        let leaf = match operation {
            "/r2r/units" | "/r2r/find" => "status",
            "/r2r/alarms" => "alarm",
            "/r2r/get" => "monitor",
            "/r2r/upgrade_status" => "upgrade",
            _ => return None,
        };
        Some(Visibility { leaf, hides, limit: usize::MAX })
    }

    pub fn hides_unit(&self, unit: Id) -> bool {
        (self.hides)(&format!("/r2r/{unit}/{}", self.leaf))
    }

    /// Asks for all the alarms that can be had, so that hidden ones crowd out as few as possible.
    pub fn widen(&mut self, params: &mut Value) {
        let limit = match &params["limit"] {
            Value::Null => Some(DEFAULT_LISTED_ALARMS.into()),
            limit => limit.as_u64().filter(|&limit| limit <= MAX_LISTED_ALARMS.into()),
        };
        if let Some(limit) = limit.filter(|_| self.leaf == "alarm")
            && (params.is_object() || params.is_null())
        {
            (self.limit, params["limit"]) = (limit as usize, json!(MAX_LISTED_ALARMS));
        }
    }

    /// Takes the hidden units out of a list or a page. If that leaves a page empty and more follow,
    /// gives the serial to go on after, which is not for the caller to see.
    pub fn filter(&self, answer: &mut Value) -> Option<Value> {
        // A unit that has not registered counts as ID 0, which only a rule with a wildcard covers.
        let id = |entry: &Value| entry["id"].to_string().parse().unwrap_or(Id::UNREGISTERED);
        let list = if answer["units"].is_array() { &mut answer["units"] } else { &mut *answer };
        let entries = list.as_array_mut()?;
        entries.retain(|entry| !self.hides_unit(id(entry)));
        entries.truncate(self.limit);
        let last = entries.last().map(|entry| entry["serial"].clone());
        let next = answer.get_mut("next").filter(|next| !next.is_null())?;
        let Some(last) = last else { return Some(next.take()) };
        *next = last;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_never_ends_at_a_hidden_serial() {
        let view = Visibility::new("/r2r/units", |flow| flow == "/r2r/2/status").unwrap();
        let [shown, hidden] = [(1, "A"), (2, "B")].map(|(id, s)| json!({ "id": id, "serial": s }));
        let mut page = json!({ "units": [shown, hidden], "next": "B" });
        assert_eq!(view.filter(&mut page), None);
        assert_eq!(page, json!({ "units": [shown], "next": "A" }));
        assert_eq!(view.filter(&mut json!({ "units": [hidden], "next": "B" })), Some(json!("B")));
    }
}
