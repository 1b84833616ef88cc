//! Holds each route to its [rate limit](RateLimit). Every node counts its own requests.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::time::{Instant, sleep};

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::state::metadata::RateLimit;

/// This node's rate limiters. The limits themselves are in the metadata.
pub(crate) struct RateLimits {
    metadata: Metadata,
    /// The limiter of each route, by the route's name and the rate that it was made for.
    limiters: DashMap<(&'static str, NonZeroU32), Arc<DefaultDirectRateLimiter>>,
}

impl RateLimits {
    pub(super) fn new(metadata: Metadata) -> Self {
        Self { metadata, limiters: DashMap::new() }
    }

    /// Whether any route has a limit. If none has, a request need not look up its route's name.
    pub(crate) fn are_set(&self) -> bool {
        !self.metadata.view().rate_limits.is_empty()
    }

    /// Waits until the route's limit lets a request through. If the wait would outlast the limit's
    /// patience or the deadline, it returns the reason to refuse the request. A limit of 0 refuses all.
    pub(crate) async fn admit(
        &self,
        route: &'static str,
        deadline: Option<Deadline>,
    ) -> Result<(), String> {
        let view = self.metadata.view();
        let Some(&RateLimit { per_second, patience, .. }) = view.rate_limits.get(route) else {
            return Ok(());
        };
        let latest =
            Instant::now() + patience.min(deadline.map_or(Duration::MAX, Deadline::leader_wait));
        if let Some(limiter) = NonZeroU32::new(per_second).map(|rate| self.limiter(route, rate)) {
            loop {
                let Err(refusal) = limiter.check() else { return Ok(()) };
                let wait = refusal.wait_time_from(limiter.clock().now());
                if Instant::now() + wait > latest {
                    break;
                }
                sleep(wait).await;
            }
        }
        Err(format!("too many requests: the limit on {route} is {per_second} a second"))
    }

    /// Returns the route's limiter for this rate. When the rate has changed, it replaces the old
    /// limiter.
    fn limiter(&self, route: &'static str, rate: NonZeroU32) -> Arc<DefaultDirectRateLimiter> {
        self.limiters.get(&(route, rate)).map(|known| Arc::clone(&known)).unwrap_or_else(|| {
            self.limiters.retain(|&(name, other), _| name != route || other == rate);
            let start = || Arc::new(RateLimiter::direct(Quota::per_second(rate)));
            Arc::clone(&self.limiters.entry((route, rate)).or_insert_with(start))
        })
    }
}
