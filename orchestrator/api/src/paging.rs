//! Pages of a list, in order of time and ID. A token names the last item seen, so items that come and go
//! between two pages shift nothing.

use aenv_types::Time;
use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::error::{ApiError, ApiResult};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

/// The query of a paged list.
#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Items in a page: 100 by default, and at most 1000.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page.
    next_token: Option<String>,
    /// `desc`, the default, for newest first; or `asc`.
    order: Option<String>,
}

fn token((time, id): (Time, &str)) -> String {
    format!("{}_{id}", time.timestamp_micros())
}

impl Paging {
    /// The page of `items` that was asked for, each shown by `show`.
    pub fn respond<T, Shown: Serialize>(
        &self,
        items: Vec<T>,
        key: impl Fn(&T) -> (Time, &str),
        show: impl Fn(&T) -> Shown,
    ) -> ApiResult<Response> {
        let (page, next) = self.page(items, key)?;
        let shown: Vec<Shown> = page.iter().map(show).collect();
        Ok((AppendHeaders(next.map(|token| ("x-next-token", token))), Json(shown)).into_response())
    }

    /// The same, for items that are themselves pages of several lists, of which some may go on.
    pub fn merge<T: Serialize>(
        &self,
        items: Vec<T>,
        goes_on: bool,
        key: impl Fn(&T) -> (Time, &str),
    ) -> ApiResult<Response> {
        let (page, next) = self.page(items, &key)?;
        let next = next.or(page.last().filter(|_| goes_on).map(|last| token(key(last))));
        Ok((AppendHeaders(next.map(|token| ("x-next-token", token))), Json(page)).into_response())
    }

    /// How many items a page has.
    pub fn limit(&self) -> ApiResult<usize> {
        match self.limit {
            Some(0) => Err(ApiError::invalid("limit must be at least 1")),
            limit => Ok(limit.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT)),
        }
    }

    /// Whether the oldest come first.
    pub fn is_ascending(&self) -> ApiResult<bool> {
        match self.order.as_ref().map(|order| order.trim().to_ascii_lowercase()).as_deref() {
            None | Some("desc") => Ok(false),
            Some("asc") => Ok(true),
            Some(_) => Err(ApiError::invalid("order must be asc or desc")),
        }
    }

    /// The last item of the page before.
    pub(crate) fn after(&self) -> ApiResult<Option<(Time, &str)>> {
        let Some(token) = &self.next_token else { return Ok(None) };
        let last = token
            .split_once('_')
            .and_then(|(micros, id)| Some((Time::from_timestamp_micros(micros.parse().ok()?)?, id)));
        last.map(Some).ok_or_else(|| ApiError::invalid("nextToken is not one that this API gave out"))
    }

    fn page<T>(
        &self,
        mut items: Vec<T>,
        key: impl Fn(&T) -> (Time, &str),
    ) -> ApiResult<(Vec<T>, Option<String>)> {
        let (limit, ascending) = (self.limit()?, self.is_ascending()?);
        let compare = |a: (Time, &str), b: (Time, &str)| if ascending { a.cmp(&b) } else { b.cmp(&a) };
        if let Some(last) = self.after()? {
            items.retain(|item| compare(key(item), last).is_gt());
        }
        let has_more = items.len() > limit;
        if has_more {
            items.select_nth_unstable_by(limit, |a, b| compare(key(a), key(b)));
            items.truncate(limit);
        }
        items.sort_unstable_by(|a, b| compare(key(a), key(b)));
        let last = items.last().filter(|_| has_more).map(&key);
        let next = last.map(token);
        Ok((items, next))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn pages_hold_every_item_once_and_in_order(
            items in prop::collection::btree_set((0..5i64, "[a-c]{1,3}"), 0..40),
            limit in 1..9usize,
            ascending: bool,
        ) {
            let mut expected: Vec<_> =
                items.into_iter().map(|(micros, id)| (Time::from_timestamp_micros(micros).unwrap(), id)).collect();
            let mut paging = Paging { limit: Some(limit), next_token: None, order: ascending.then(|| "ASC".into()) };
            let mut seen = Vec::new();
            loop {
                let (page, next) = paging.page(expected.clone(), |(time, id)| (*time, id.as_str())).unwrap();
                prop_assert!(page.len() == limit || (next.is_none() && page.len() < limit));
                seen.extend(page);
                paging.next_token = next;
                if paging.next_token.is_none() {
                    break;
                }
            }
            if !ascending {
                expected.reverse();
            }
            prop_assert_eq!(seen, expected);
        }
    }
}
