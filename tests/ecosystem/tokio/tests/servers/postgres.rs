//! sqlx, with a connection pool.

use futures::TryStreamExt;
use sqlx::postgres::PgPoolOptions;

use crate::read_variable;
use crate::support::run_test_without_threads;

#[test]
fn tasks_share_a_pool_that_is_smaller_than_their_number() {
    run_test_without_threads(async || {
        let url = read_variable("HANDBELL_TEST_POSTGRES_URL");
        let pool = PgPoolOptions::new().max_connections(4).connect(&url).await?;
        sqlx::query("CREATE TABLE items (id INT PRIMARY KEY)").execute(&pool).await?;

        let spawn_transaction = |id: i32| {
            let pool = pool.clone();
            handbell::spawn(async move {
                let mut transaction = pool.begin().await?;
                let insert = sqlx::query("INSERT INTO items VALUES ($1)").bind(id);
                insert.execute(&mut *transaction).await?;
                // Dropping a transaction rolls it back, and returns its connection in a tokio task.
                if id % 2 == 0 { transaction.commit().await } else { Ok(()) }
            })
        };
        for task in Vec::from_iter((0..100).map(spawn_transaction)) {
            task.await??;
        }
        assert!((2..=4).contains(&pool.size()), "{pool:?}");

        let rows = sqlx::query_scalar::<_, i32>("SELECT id FROM items ORDER BY id").fetch(&pool);
        let ids: Vec<i32> = rows.try_collect().await?;
        assert_eq!(ids, Vec::from_iter((0..100).step_by(2)));

        sqlx::query("DROP TABLE items").execute(&pool).await?;
        pool.close().await;
        Ok(())
    });
}
