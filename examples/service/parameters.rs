//! The parameters of a URL. One that no handler takes is refused, since a misspelt condition would
//! otherwise give a wrong answer.

use std::collections::BTreeMap;

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;

use super::refusal::Refusal;

pub(super) struct Parameters(BTreeMap<String, String>);

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let Query(pairs): Query<Vec<(String, String)>> =
            Query::try_from_uri(&request.uri).map_err(Refusal::bad_input)?;
        let mut values = BTreeMap::new();
        for (name, value) in pairs {
            if values.insert(name.clone(), value).is_some() {
                return Err(Refusal::bad_input(format!("the parameter {name:?} is repeated")));
            }
        }
        Ok(Self(values))
    }
}

impl Parameters {
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(super) fn take_count(&mut self, name: &str) -> Result<Option<usize>, Refusal> {
        let count = self.take(name).map(|text| text.parse()).transpose();
        count.map_err(|_| Refusal::bad_input(format!("{name:?} must be a number of rows")))
    }

    pub(super) fn refuse_the_rest(self) -> Result<(), Refusal> {
        match self.0.into_keys().next() {
            Some(name) => Err(Refusal::bad_input(format!("the parameter {name:?} is unknown"))),
            None => Ok(()),
        }
    }
}

pub(super) fn missing(name: &str) -> Refusal {
    Refusal::bad_input(format!("the parameter {name:?} is missing"))
}
