//! Holds each route to its [rate limit](RateLimit). Every node counts its own requests.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use dashmap::DashMap;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::time::{Instant, sleep};

use super::catalogue::Route;
use super::{ApiError, Kind};
use crate::deadline::Deadline;
use crate::metadata::RateLimit;

#[derive(Default)]
pub(super) struct Throttle(DashMap<(&'static str, NonZeroU32), Arc<DefaultDirectRateLimiter>>);

impl Throttle {
    /// Waits for the request's turn, or gives its refusal if that would take too long.
    pub(super) async fn admit(
        &self,
        route: &'static Route,
        limit: &RateLimit,
        deadline: Option<Deadline>,
    ) -> Option<Response> {
        let time_left = deadline.map_or(Duration::MAX, Deadline::leader_wait);
        let latest = Instant::now() + limit.patience.min(time_left);
        if let Some(rate) = NonZeroU32::new(limit.per_second) {
            let limiter = self.limiter(route, rate);
            loop {
                let wait = limiter.check().err()?.wait_time_from(limiter.clock().now());
                if Instant::now() + wait > latest {
                    break;
                }
                sleep(wait).await;
            }
        }
        let reason = format!(
            "too many requests: the limit on {} is {} a second",
            route.name, limit.per_second
        );
        Some(match route.path.starts_with("/v1/") {
            true => ApiError::new(Kind::RateLimited, reason).into_response(),
            false => (StatusCode::TOO_MANY_REQUESTS, reason).into_response(),
        })
    }

    fn limiter(&self, route: &'static Route, rate: NonZeroU32) -> Arc<DefaultDirectRateLimiter> {
        let key = (route.name.as_str(), rate);
        self.0.get(&key).map(|known| Arc::clone(&known)).unwrap_or_else(|| {
            self.0.retain(|&(name, other), _| name != key.0 || other == rate);
            let start = || Arc::new(RateLimiter::direct(Quota::per_second(rate)));
            Arc::clone(&self.0.entry(key).or_insert_with(start))
        })
    }
}
