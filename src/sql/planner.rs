//! The one way from SQL to a plan, and from a plan to rows.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{TableReference, plan_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, Volatility, WindowUDF,
};
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::optimizer::{Analyzer, Optimizer, OptimizerRule};
use datafusion::prelude::{SQLOptions, SessionConfig};
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast;

use super::checked::CheckedArithmetic;
use super::harmonise::Harmonise;
use super::{
    Allowance, SourceTable, aggregate, collect, detours, growth, runtime, scalar, sketch_scalar, syntax, timestamp_type,
};
use crate::time::{Micros, Zone};

struct Functions {
    scalar: HashMap<String, Arc<ScalarUDF>>,
    higher_order: HashMap<String, Arc<HigherOrderUDF>>,
    aggregate: HashMap<String, Arc<AggregateUDF>>,
    window: HashMap<String, Arc<WindowUDF>>,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

static FUNCTIONS: LazyLock<Functions> = LazyLock::new(|| {
    macro_rules! by_name {
        ($functions:expr) => {{
            let mut named = HashMap::new();
            for function in $functions {
                for name in function.aliases().iter().map(String::as_str).chain([function.name()]) {
                    named.insert(name.to_owned(), function.clone());
                }
            }
            named
        }};
    }
    // DataFusion's own approximations have no bounds.
    let exact = SessionStateDefaults::default_aggregate_functions()
        .into_iter()
        .filter(|function| !function.name().starts_with("approx_"));
    Functions {
        scalar: by_name!(
            SessionStateDefaults::default_scalar_functions()
                .into_iter()
                .map(growth::limited)
                .chain([scalar::time_bucket()])
                .chain(sketch_scalar::functions())
        ),
        higher_order: by_name!(SessionStateDefaults::default_higher_order_functions()),
        aggregate: by_name!(exact.chain(aggregate::functions())),
        window: by_name!(SessionStateDefaults::default_window_functions()),
        planners: SessionStateDefaults::default_expr_planners(),
    }
});

/// False for functions of the wall clock or of chance.
pub fn is_repeatable(function: &str) -> bool {
    FUNCTIONS.scalar.get(function).is_none_or(|function| function.signature().volatility == Volatility::Immutable)
}

pub fn is_aggregate(function: &str) -> bool {
    FUNCTIONS.aggregate.contains_key(function)
}

pub fn function_names() -> Vec<String> {
    [suggestible(&FUNCTIONS.scalar), suggestible(&FUNCTIONS.aggregate), suggestible(&FUNCTIONS.window)].concat()
}

pub fn check_read_only(plan: &LogicalPlan) -> Result<()> {
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false).verify_plan(plan)
}

/// Of `$1`, `$2` and so on, where the plan shows them.
pub fn parameter_types(plan: &LogicalPlan, count: usize) -> Result<Vec<Option<DataType>>> {
    let types = plan.get_parameter_types()?;
    Ok((1..=count).map(|number| types.get(&format!("${number}")).cloned().flatten()).collect())
}

/// Plans and runs one statement, in one time zone and at one `now()`.
pub struct Planner {
    zone: Zone,
    state: SessionState,
    memory: Arc<Allowance>,
    tables: Vec<(TableReference, Arc<dyn TableSource>)>,
    /// Names that are resolved before planning, to be offered for a misspelt one.
    pub other_tables: Vec<String>,
}

impl Planner {
    pub fn new(zone: Zone, memory: Arc<Allowance>) -> Result<Planner> {
        // With one partition and no spilling, floats and sketches always merge in the same order.
        let mut config = SessionConfig::new().with_target_partitions(1).with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some(zone.name().to_owned());
        options.execution.skip_partial_aggregation_probe_ratio_threshold = 1.0;
        options.execution.skip_physical_aggregate_schema_check = true;
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime(memory.clone())?)
            .with_analyzer_rules(Vec::new())
            .with_aggregate_functions(FUNCTIONS.aggregate.get("first_value").cloned().into_iter().collect())
            .build();
        state.mark_start_execution();
        Ok(Planner { zone, state, memory, tables: Vec::new(), other_tables: Vec::new() })
    }

    pub fn set_now(&mut self, now: Micros) {
        self.state.execution_props_mut().query_execution_start_time = chrono::DateTime::from_timestamp_micros(now);
    }

    pub fn add_table(&mut self, name: TableReference, table: Arc<dyn TableSource>) {
        self.tables.push((name, table));
    }

    /// The plan as it was written, whose parameters may still be open.
    pub fn translate(&self, mut query: ast::Query) -> Result<LogicalPlan> {
        let used = syntax::table_names(&query);
        let sources =
            self.tables.iter().filter_map(|(_, table)| (table.as_ref() as &dyn Any).downcast_ref::<SourceTable>());
        let mut times =
            Vec::from_iter(sources.filter(|own| used.contains(&own.name)).map(|own| own.event_time.as_str()));
        times.dedup();
        syntax::desugar(&mut query, if let [time] = times[..] { Some(time) } else { None })
            .map_err(DataFusionError::Plan)?;
        let options = ParserOptions::new()
            .with_parse_float_as_decimal(true)
            .with_map_string_types_to_utf8view(false)
            .with_collect_spans(true);
        let plan =
            SqlToRel::new_with_options(self, options).sql_statement_to_plan(ast::Statement::Query(Box::new(query)))?;
        check_read_only(&plan).map(|()| plan)
    }

    /// The plan with the types that its answer will have.
    pub fn analyse(&self, query: ast::Query) -> Result<LogicalPlan> {
        let analyzer = Analyzer::with_rules(vec![
            Arc::new(ResolveGroupingFunction::new()),
            Arc::new(Harmonise),
            Arc::new(TypeCoercion::new()),
            Arc::new(CheckedArithmetic),
        ]);
        analyzer.execute_and_check(self.translate(query)?, self.options(), |_, _| {})
    }

    /// Plans as far as two spellings of one thing become equal: typed, simplified, and with filters
    /// next to their tables.
    pub fn plan(&self, query: ast::Query) -> Result<LogicalPlan> {
        let rules = (ReplaceDistinctWithAggregate::new(), PushDownFilter::new());
        self.simplify(query, vec![Arc::new(rules.0), Arc::new(rules.1)])
    }

    /// Typed and simplified, with each node where it was written.
    pub fn plan_in_place(&self, query: ast::Query) -> Result<LogicalPlan> {
        self.simplify(query, Vec::new())
    }

    fn simplify(&self, query: ast::Query, mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>>) -> Result<LogicalPlan> {
        rules.insert(0, Arc::new(SimplifyExpressions::new()));
        let plan = Optimizer::with_rules(rules).optimize(self.analyse(query)?, &self.state, |_, _| {})?;
        growth::check_constants(&plan).map(|()| plan)
    }

    pub fn run(&self, plan: &LogicalPlan) -> Result<RecordBatch> {
        let plan = &detours::add(plan.clone())?;
        self.memory.during(|| collect(self.state.create_physical_plan(plan), self.state.task_ctx(), &self.memory))
    }
}

impl ContextProvider for Planner {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        self.tables.iter().find(|(known, _)| *known == name).map(|(_, table)| table.clone()).ok_or_else(|| {
            let known: Vec<_> = self
                .tables
                .iter()
                .map(|(known, _)| known.to_string())
                .chain(self.other_tables.iter().cloned())
                .collect();
            plan_datafusion_err!("there is no table {name}; the tables are {}", known.join(", "))
        })
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &FUNCTIONS.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(ZonedTimestamps(self.zone)))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let function = FUNCTIONS.scalar.get(name)?;
        Some(function.inner().with_updated_config(self.options()).map_or_else(|| function.clone(), Arc::new))
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        FUNCTIONS.higher_order.get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        FUNCTIONS.aggregate.get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        FUNCTIONS.window.get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        suggestible(&FUNCTIONS.scalar)
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        suggestible(&FUNCTIONS.higher_order)
    }

    fn udaf_names(&self) -> Vec<String> {
        suggestible(&FUNCTIONS.aggregate)
    }

    fn udwf_names(&self) -> Vec<String> {
        suggestible(&FUNCTIONS.window)
    }
}

/// Names to offer for a misspelt one, in a steady order. Those with a space are internal.
fn suggestible<T>(functions: &HashMap<String, T>) -> Vec<String> {
    let mut names: Vec<_> = functions.keys().filter(|name| !name.contains(' ')).cloned().collect();
    names.sort();
    names
}

/// Makes SQL's `TIMESTAMP` the same type as a source's.
#[derive(Debug)]
struct ZonedTimestamps(Zone);

impl TypePlanner for ZonedTimestamps {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        Ok(matches!(sql_type, ast::DataType::Timestamp(..))
            .then(|| Arc::new(Field::new("", timestamp_type(self.0), true))))
    }
}
