//! The data routes under `/v1/volumes/`: keys, scans, batches, watches, locks and sequences.
//!
//! Every handler takes the same steps. It makes a `DataRequest` (`request.rs`), which reads the body and
//! the parameters that all routes share. It decodes what is its own, such as the conditional headers
//! (`conditions.rs`) or a scan's cursor (`cursor.rs`). It then gets a `Call` from `service::keys`, which
//! carries the operation to the right partitions, and encodes the result (`outcome.rs`).
//!
//! The handlers build the operations of `state::kv`, but reach partitions only through that
//! service. A handler's doc comment is its summary in the OpenAPI document.

mod batch;
mod conditions;
mod cursor;
mod events;
mod keys;
mod locks;
mod outcome;
mod request;
mod scan;
mod sequences;
mod summary;
mod watch;

use axum::routing::any;
use raftstore_api::ErrorBody;
use raftstore_api::data::CommonParameters;
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::{OpenApi, Ref, RefOr, Required};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub(super) use self::request::deadline;
use super::catalogue::{json_response, named_schemas, text_parameter};
use super::{ApiError, Routes};
pub(super) use request::register_latencies;

pub(super) fn routes() -> Routes {
    let mut routes = Routes::default()
        .routes(routes!(keys::get, keys::put, keys::delete))
        .routes(routes!(scan::scan))
        .routes(routes!(batch::batch))
        .routes(routes!(locks::show, locks::acquire, locks::release))
        .routes(routes!(locks::list))
        .routes(routes!(sequences::show, sequences::advance))
        .routes(routes!(watch::watch))
        .routes(routes!(summary::show))
        .routes(routes!(summary::show_with_slash));
    describe_what_all_take(routes.get_openapi_mut());
    let refuse = |what| any(async move || ApiError::bad_request(format!("the {what} is empty")));
    routes
        .route("/v1/volumes/{vol}/keys/", refuse("key"))
        .route("/v1/volumes/{vol}/locks/", refuse("name"))
        .route("/v1/volumes/{vol}/sequences/", refuse("name"))
}

/// Whether a request to the route with this pattern may go on for long after it has been let in.
pub(super) fn may_last(pattern: &str) -> bool {
    pattern.ends_with("/watch") || pattern.ends_with("/locks/{*name}")
}

/// Adds what all data routes share to the description of each: the volume, the common parameters,
/// `Idempotency-Key` and the error response.
fn describe_what_all_take(api: &mut OpenApi) {
    const ONCE: &str =
        "A write that is repeated with this key gets the first answer, and is not applied again";
    let volume = text_parameter("vol", ParameterIn::Path).required(Required::True).build();
    let once =
        text_parameter("Idempotency-Key", ParameterIn::Header).description(Some(ONCE)).build();
    let schemas = &mut api.components.get_or_insert_default().schemas;
    schemas.extend(named_schemas::<ErrorBody>());
    let items = api.paths.paths.values_mut();
    for operation in
        items.flat_map(|it| [&mut it.get, &mut it.put, &mut it.post, &mut it.delete]).flatten()
    {
        let parameters = operation.parameters.get_or_insert_default();
        parameters.insert(0, RefOr::T(volume.clone()));
        parameters.extend(
            CommonParameters::into_params(|| None).into_iter().chain([once.clone()]).map(RefOr::T),
        );
        let error = json_response("An error", Ref::from_schema_name(ErrorBody::name()).into());
        operation.responses.responses.insert("default".to_owned(), error.into());
        operation.tags = Some(vec!["data".to_owned()]);
    }
}
