//! The head of a cached answer, and what HTTP's caching rules say of it.

use std::time::SystemTime;

use http_cache_semantics::{CacheOptions, CachePolicy};
use hyper::header::{self, HeaderMap, HeaderName};
use hyper::http::request;
use hyper::{Response, StatusCode};
use serde::{Deserialize, Serialize};

use crate::headers::{from_pairs, items, to_pairs};

const MAX_BYTES: usize = 16 << 10;
/// What a 304 may change.
const REFRESHED: [HeaderName; 4] = [header::AGE, header::CACHE_CONTROL, header::DATE, header::EXPIRES];

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    status: u16,
    headers: Vec<(String, String)>,
    pub received_at: SystemTime,
}

impl Head {
    pub fn new(status: StatusCode, headers: &HeaderMap) -> Head {
        let mut headers = headers.clone();
        // It would tie together all who got it.
        headers.remove(header::SET_COOKIE);
        if age_of(&headers).is_none() {
            headers.remove(header::AGE);
        }
        Head { status: status.as_u16(), headers: to_pairs(&headers), received_at: SystemTime::now() }
    }

    /// The same, after the server has answered 304 with these headers.
    pub fn refreshed(&self, fresh: &HeaderMap) -> Head {
        let (mut head, ()) = self.as_received().into_parts();
        head.headers.remove(header::AGE);
        for name in REFRESHED.into_iter().filter(|name| fresh.contains_key(name)) {
            head.headers.remove(&name);
            head.headers.extend(fresh.get_all(&name).iter().map(|value| (name.clone(), value.clone())));
        }
        Head::new(head.status, &head.headers)
    }

    fn as_received(&self) -> Response<()> {
        let mut response = Response::new(());
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_GATEWAY);
        *response.headers_mut() = from_pairs(&self.headers);
        response
    }

    fn policy(&self, request: &request::Parts) -> CachePolicy {
        CachePolicy::new_options(request, &self.as_received(), self.received_at, CacheOptions::default())
    }

    /// Whether it may be kept, and would be of use later.
    pub fn is_worth_keeping(&self, request: &request::Parts) -> bool {
        let (policy, mut validators) = (self.policy(request), HeaderMap::new());
        self.add_validators(&mut validators);
        policy.is_storable()
            && (!validators.is_empty() || !policy.is_stale(SystemTime::now()))
            && self.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() <= MAX_BYTES
    }

    /// Whether the server might have given another answer to the guest's own headers.
    pub fn depends_on_the_client(&self) -> bool {
        let varies = items(self.as_received().headers(), header::VARY);
        varies.iter().any(|name| ["*", "accept-language", "referer", "user-agent"].contains(&name.as_str()))
    }

    /// `request` is what the server got, and `asked` what the guest sent.
    pub fn is_fresh_for(&self, request: &request::Parts, asked: &request::Parts) -> bool {
        let mut wishes = request.clone();
        for name in [header::CACHE_CONTROL, header::PRAGMA] {
            wishes
                .headers
                .extend(asked.headers.get_all(&name).iter().map(|value| (name.clone(), value.clone())));
        }
        self.policy(request).before_request(&wishes, SystemTime::now()).satisfies_without_revalidation()
    }

    /// Makes a request one that the server answers with 304 if this is still right.
    pub fn add_validators(&self, headers: &mut HeaderMap) {
        let (own, ()) = self.as_received().into_parts();
        for (condition, validator) in
            [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)]
        {
            headers.extend(own.headers.get(validator).map(|value| (condition, value.clone())));
        }
    }

    pub fn response(&self) -> Response<()> {
        let mut response = self.as_received();
        let kept_for = self.received_at.elapsed().unwrap_or_default().as_secs();
        let age = u64::from(age_of(response.headers()).unwrap_or(0)) + kept_for;
        response.headers_mut().insert(header::AGE, age.into());
        response
    }

    /// The answer to a guest that has this already.
    pub fn not_modified(&self, asked: &HeaderMap) -> Option<Response<()>> {
        let mut own = HeaderMap::new();
        self.add_validators(&mut own);
        let conditions = [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE];
        let condition = conditions.into_iter().find(|name| asked.contains_key(name))?;
        let mut response = Some(self.response())
            .filter(|_| self.status == 200 && asked.get(&condition) == own.get(&condition))?;
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        response.headers_mut().remove(header::CONTENT_LENGTH);
        Some(response)
    }
}

fn age_of(headers: &HeaderMap) -> Option<u32> {
    headers.get(header::AGE)?.to_str().ok()?.parse().ok()
}
