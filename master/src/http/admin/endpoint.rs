//! Turns an [`AdminRoute`] and its handler into an axum route with an OpenAPI description.
//!
//! A handler takes the route's request type and returns its reply type, so one that disagrees with
//! the API crate does not compile. Decoding, the envelope and the description are all done here.

use std::ops::Deref;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use raftstore_api::{AdminRoute, Code, Envelope, Input};
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::openapi::path::{HttpMethod, OperationBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::schema::{AnyOfBuilder, Object, Type};
use utoipa::openapi::{AllOfBuilder, Content, ObjectBuilder, Paths, Ref, Required};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::UtoipaMethodRouter;

use crate::base::deadline::Deadline;
use crate::http::App;
use crate::http::access::PUBLIC_VIEWS;
use crate::http::catalogue::{json_response, named_schemas};
use crate::http::gate::RequestContext;
use crate::http::parameters::BadParameter;
use crate::service::Services;
use crate::service::admin::{Failure, refuse};

const MAX_BODY_BYTES: usize = 64 << 10;

/// What a handler returns: the route's reply, or a refusal with one of CubeFS's codes.
pub(super) type Answer<R> = Result<R, Failure>;
/// One route as `utoipa_axum` takes it: its schemas, its OpenAPI paths, and its method router.
type Endpoint = UtoipaMethodRouter<Arc<Services>>;

/// What a handler gets besides its request: the services, and the head of the HTTP request.
pub(super) struct Context {
    services: Arc<Services>,
    pub(super) head: Parts,
    /// Whether the reply may be going to someone who has no token.
    pub(super) may_be_public: bool,
}

impl Deref for Context {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

/// Makes the endpoint of a route whose request comes as parameters, in the query or in a form.
pub(super) fn parameters<Q, R, F>(route: AdminRoute<Q, R>, handler: fn(Context, Q) -> F) -> Endpoint
where
    Q: DeserializeOwned + IntoParams + Send + 'static,
    R: Serialize + ToSchema,
    F: Future<Output = Answer<R>> + Send + 'static,
{
    let operation =
        OperationBuilder::new().parameters(Some(Q::into_params(|| Some(ParameterIn::Query))));
    endpoint(route, operation, move |mut context, _| async move {
        let accepted = RequestContext::take(&mut context.head);
        context.may_be_public = accepted.has_public_reads;
        let request = accepted.parameters.parse()?;
        handler(context, request).await
    })
}

/// Makes the endpoint of a route whose request is its body. The body is read as JSON whatever its
/// `Content-Type`, so that `curl -d` will do.
pub(super) fn json<Q, R, F>(route: AdminRoute<Q, R>, handler: fn(Context, Q) -> F) -> Endpoint
where
    Q: DeserializeOwned + ToSchema + Send + 'static,
    R: Serialize + ToSchema,
    F: Future<Output = Answer<R>> + Send + 'static,
{
    let content = Content::new(Some(Ref::from_schema_name(Q::name())));
    let body = RequestBodyBuilder::new()
        .content("application/json", content)
        .required(Some(Required::True));
    let operation = OperationBuilder::new().request_body(Some(body.build()));
    let mut endpoint = endpoint(route, operation, move |context, body| async move {
        let Some(Ok(bytes)) = Deadline::standard().limit(to_bytes(body, MAX_BODY_BYTES)).await
        else {
            return refuse(
                Code::BadParameter,
                format!("the body is late, cut short or over {MAX_BODY_BYTES} bytes"),
            );
        };
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(request) => handler(context, request).await,
            Err(error) => {
                refuse(Code::BadParameter, format!("the body is not the JSON expected: {error}"))
            }
        }
    });
    endpoint.0.extend(named_schemas::<Q>());
    endpoint
}

/// Does what both kinds of route share: it wraps the result of `answer` in the envelope, and
/// completes `operation`, which so far describes only the request.
fn endpoint<Q, R, F>(
    AdminRoute { path, name, input, summary, .. }: AdminRoute<Q, R>,
    operation: OperationBuilder,
    answer: impl Fn(Context, Body) -> F + Clone + Send + Sync + 'static,
) -> Endpoint
where
    R: Serialize + ToSchema,
    F: Future<Output = Answer<R>> + Send + 'static,
{
    let (filter, methods) = match input {
        Input::Get => (MethodFilter::GET, vec![HttpMethod::Get]),
        Input::GetOrPost => {
            (MethodFilter::GET.or(MethodFilter::POST), vec![HttpMethod::Get, HttpMethod::Post])
        }
        Input::Json => (MethodFilter::POST, vec![HttpMethod::Post]),
    };
    let serve = move |State(services): App, request: Request| async move {
        let (head, body) = request.into_parts();
        let data = Some(answer(Context { services, head, may_be_public: true }, body).await?);
        Answer::Ok(
            Json(Envelope { code: 0, msg: "success".to_owned(), data, applied: false })
                .into_response(),
        )
    };
    let tag = match path {
        _ if PUBLIC_VIEWS.contains(&path) => "views",
        _ if path.starts_with("/user/") => "users",
        _ => "admin",
    };
    let envelope = || Ref::from_schema_name(Envelope::<()>::name());
    let data = AnyOfBuilder::new().item(R::schema()).item(Object::with_type(Type::Null));
    let reply =
        AllOfBuilder::new().item(envelope()).item(ObjectBuilder::new().property("data", data));
    let operation = operation
        .operation_id(Some(name))
        .summary(Some(summary))
        .tag(tag)
        .response("200", json_response("The result, or a refusal", reply.into()))
        .response("400", json_response("The metadata group has no leader", envelope().into()));
    let (mut schemas, mut paths) = (named_schemas::<Envelope<()>>(), Paths::new());
    R::schemas(&mut schemas);
    paths.add_path_operation(path, methods, operation);
    (schemas, paths, on(filter, serve))
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // As in CubeFS, a refusal has status 200, unless there is no leader. Status 400 then makes
        // CubeFS's SDK try the next node, which may have one.
        let status =
            if self.code == Code::NoLeader { StatusCode::BAD_REQUEST } else { StatusCode::OK };
        let Self { code, message: msg, applied } = self;
        (status, Json(Envelope::<()> { code: code as u8, msg, data: None, applied }))
            .into_response()
    }
}

impl From<BadParameter> for Failure {
    fn from(error: BadParameter) -> Self {
        Self::new(Code::BadParameter, error)
    }
}
