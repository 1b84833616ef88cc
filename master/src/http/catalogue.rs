//! The OpenAPI description that is generated from the handlers, and the table of routes derived from it.

use std::mem;
use std::sync::LazyLock;

use axum::http::Method;
use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn, PathItem};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, RefOr, ResponseBuilder, Schema};
use utoipa::{PartialSchema, ToSchema};

/// The description of the admin, data and probe routes. [`document`] completes it for serving.
static DESCRIPTION: LazyLock<OpenApi> = LazyLock::new(|| {
    let mut description = super::described().into_openapi();
    // Axum writes a parameter that may hold slashes as `{*key}`. OpenAPI has no such mark.
    let paths = &mut description.paths.paths;
    *paths = mem::take(paths).into_iter().map(|(path, it)| (path.replace("{*", "{"), it)).collect();
    description
});

/// Every described route. The methods that share an operation id make one route.
pub(super) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    let mut routes: Vec<Route> = Vec::new();
    for (path, item) in &DESCRIPTION.paths.paths {
        for (method, operation) in operations(item) {
            let name = operation.operation_id.clone().unwrap_or_default().to_lowercase();
            match routes.last_mut().filter(|last| last.name == name) {
                Some(last) => last.methods.push(method),
                None => routes.push(Route { name, path: path.clone(), methods: vec![method] }),
            }
        }
    }
    routes
});

/// The path and the methods that one handler serves.
pub(super) struct Route {
    /// The operation id in lower case, by which a rate limit names the route. CubeFS's routes have
    /// CubeFS's names.
    pub(super) name: String,
    pub(super) path: String,
    pub(super) methods: Vec<Method>,
}

impl Route {
    pub(super) fn named(name: &str) -> Option<&'static Self> {
        ROUTES.iter().find(|route| route.name.eq_ignore_ascii_case(name))
    }

    /// Finds the route that serves a request. `pattern` is the path as the router matched it.
    pub(super) fn serving(method: &Method, pattern: &str) -> Option<&'static Self> {
        let method = if method == Method::HEAD { &Method::GET } else { method };
        let is_at = |route: &Self| route.path.chars().eq(pattern.chars().filter(|&c| c != '*'));
        ROUTES.iter().find(|route| route.methods.contains(method) && is_at(route))
    }

    /// Names the route for people: its path, with its method in front if other routes share the path.
    pub(super) fn label(&self) -> String {
        match ROUTES.iter().filter(|other| other.path == self.path).count() {
            1 => self.path.clone(),
            _ => format!("{} {}", self.methods[0], self.path),
        }
    }
}

/// Lists the methods of a path, each with its operation.
pub(super) fn operations(item: &PathItem) -> impl Iterator<Item = (Method, &Operation)> {
    let by_method = [
        (Method::GET, &item.get),
        (Method::POST, &item.post),
        (Method::PUT, &item.put),
        (Method::DELETE, &item.delete),
    ];
    by_method.into_iter().filter_map(|(method, operation)| Some((method, operation.as_ref()?)))
}

/// Returns the schema of `T` and the schemas that it refers to, each with its name.
pub(super) fn named_schemas<T: ToSchema>() -> Vec<(String, RefOr<Schema>)> {
    let mut schemas = vec![(T::name().into_owned(), T::schema())];
    T::schemas(&mut schemas);
    schemas
}

/// Starts the description of an optional parameter or header that holds text.
pub(super) fn text_parameter(name: &str, place: ParameterIn) -> ParameterBuilder {
    ParameterBuilder::new().name(name).parameter_in(place).schema(Some(String::schema()))
}

pub(super) fn json_response(meaning: &str, schema: RefOr<Schema>) -> ResponseBuilder {
    ResponseBuilder::new()
        .description(meaning)
        .content("application/json", Content::new(Some(schema)))
}

/// Builds the document that `/openapi.json` serves.
pub(super) fn document() -> OpenApi {
    let mut document = DESCRIPTION.clone();
    document.info = Info::new("Raftstore", env!("CARGO_PKG_VERSION"));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let token = SecurityRequirement::new("token", [""; 0]);
    document.security = Some(vec![SecurityRequirement::default(), token]);
    // OpenAPI wants a unique id for each method, but one handler may serve both GET and POST.
    for item in document.paths.paths.values_mut() {
        if let (Some(get), Some(post)) = (&item.get, &mut item.post)
            && get.operation_id == post.operation_id
        {
            post.operation_id.get_or_insert_default().push_str("ByPost");
        }
    }
    document
}
