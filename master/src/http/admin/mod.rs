//! The admin routes, with CubeFS's paths, parameters, envelope and key names.
//!
//! A figure that is not known is left out of a reply or is null, and is never given as zero. A change
//! is forwarded to the metadata's leader through Raft, and a read waits until this node has all that
//! the leader has committed.

mod client;
mod cluster;
mod envelope;
mod figures;
mod grants;
mod json;
mod limits;
mod nodes;
mod partitions;
mod raft;
mod shape;
mod status;
mod unused;
mod users;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use super::catalogue::Route;
use super::parameters::BadParameter;
use super::{ApiError, Kind};
use crate::admin::MAX_DESCRIPTION_BYTES;
use crate::deadline::Deadline;
use crate::metadata::{REPORT_INTERVAL, Summary, View};
use crate::node::Node;
pub(super) use raft::group_status;
pub(super) use unused::Unused;

/// How long a request waits for the metadata group if it can do without.
const BRIEF_TIME: Duration = Duration::from_secs(1);

type Routes = OpenApiRouter<Arc<Node>>;

pub(super) fn routes() -> Routes {
    let mut routes = cluster::routes()
        .merge(status::routes())
        .merge(raft::routes())
        .merge(nodes::routes())
        .merge(volumes::routes())
        .merge(client::routes())
        .merge(partitions::routes())
        .merge(users::routes())
        .merge(grants::routes())
        .merge(limits::routes());
    describe_answers(&mut routes);
    routes.route_layer(middleware::from_fn(refuse_head))
}

fn describe_answers(routes: &mut Routes) {
    let (api, name) = (routes.get_openapi_mut(), envelope::Schema::name());
    api.components
        .get_or_insert_default()
        .schemas
        .insert(name.to_string(), envelope::Schema::schema());
    let items = api.paths.paths.values_mut();
    for operation in items.flat_map(|item| [&mut item.get, &mut item.post]).flatten() {
        for (status, meaning) in
            [("200", "The result, or a refusal"), ("400", "The metadata group has no leader")]
        {
            let envelope = Content::new(Some(Ref::from_schema_name(name.clone())));
            let answer =
                ResponseBuilder::new().description(meaning).content("application/json", envelope);
            operation.responses.responses.insert(status.to_owned(), answer.into());
        }
    }
}

/// Routes change state on GET, and left alone axum would run them for HEAD too.
async fn refuse_head(path: MatchedPath, request: Request, next: Next) -> Response {
    if request.method() == Method::HEAD && Route::serving(&Method::POST, path.as_str()).is_some() {
        let error = ApiError::new(Kind::BadMethod, "the route takes only GET and POST");
        return ([(header::ALLOW, "GET,POST")], error).into_response();
    }
    next.run(request).await
}

fn brief() -> Deadline {
    Deadline::after(BRIEF_TIME)
}

/// The current view if it can be had soon, or else this node's own: for the routes that are needed
/// most when the metadata group is down.
async fn best_view(node: &Node) -> Arc<View> {
    node.metadata.current_view(brief()).await.unwrap_or_else(|_| node.metadata.view())
}

/// The same, with the nodes' reports if there is a leader to ask.
async fn best_knowledge(node: &Node) -> (Arc<View>, Option<Summary>) {
    match node.metadata.current_view(brief()).await {
        Ok(view) => (view, node.metadata.summary(Deadline::after(2 * REPORT_INTERVAL)).await.ok()),
        Err(_) => (node.metadata.view(), None),
    }
}

fn description(text: Option<&str>) -> Result<Option<String>, BadParameter> {
    if text.is_some_and(|text| text.len() > MAX_DESCRIPTION_BYTES) {
        return Err(BadParameter::new(
            "description",
            format!("it is over the limit of {MAX_DESCRIPTION_BYTES} bytes"),
        ));
    }
    Ok(text.map(str::to_owned))
}
